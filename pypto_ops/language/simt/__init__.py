"""`pl.simt`: scalar functions that a vector core runs as many threads."""

from pypto_ops.ir.ops.threads import syncthreads, threadfence, threadfence_block
from pypto_ops.language.simt.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_dec,
    atomic_exch,
    atomic_inc,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_sub,
    atomic_xor,
)
from pypto_ops.language.simt.launches import (
    block_dim,
    block_idx,
    function,
    grid_dim,
    launch,
    linear_thread_idx,
    thread_idx,
    warp_size,
)
from pypto_ops.language.simt.numbers import *  # noqa: F403
from pypto_ops.language.simt.warps import (
    lane_id,
    lanemask_eq,
    lanemask_ge,
    lanemask_gt,
    lanemask_le,
    lanemask_lt,
    warp_active_mask,
    warp_all,
    warp_any,
    warp_ballot,
    warp_reduce_add,
    warp_reduce_max,
    warp_reduce_min,
    warp_shfl,
    warp_shfl_down,
    warp_shfl_up,
    warp_shfl_xor,
)
