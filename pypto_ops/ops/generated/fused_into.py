"""`torch.ops.pypto._fused_into`: pointwise jobs that write into tensors which exist already.

Only the backend calls it, in graphs that are never stored. The backend has checked that an output
overlaps no other tensor of the launch, unless it is the very view that its own job reads.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.generate.kinds.placed import Job, Placed
from pypto_ops.generate.spec import DTYPE_NAMES, SCALAR, Spec
from pypto_ops.generate.writer import write_module
from pypto_ops.ops.generated.fused import constants_of, load_module
from pypto_ops.planning import strided
from pypto_ops.planning.policy import policy_for
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.runtime.plan import Plan

_Operands = tuple[Spec, list[Tensor], list[strided.Lookup]]
_parse = functools.cache(Spec.from_text)


@functools.cache
def _prepare(jobs: tuple[Job, ...]) -> tuple[Any, Any, int]:
    """The kernel, its TilingData class, and the elements in its chunk."""
    kind = Placed(jobs)
    module = load_module(write_module(kind))
    return getattr(module, kind.name), module.Tiling, kind.chunk or 0


def _jobs(
    args: Sequence[Tensor],
    outs: Sequence[Tensor],
    indices: Sequence[Tensor],
    specs: Sequence[str],
    lookups: Sequence[int],
) -> Iterator[_Operands]:
    """`lookups` has three numbers for each index tensor: its job, its table, and if it wraps."""
    inputs, outputs = iter(args), iter(outs)
    for j, spec in enumerate(map(_parse, specs)):
        tensors = [*itertools.islice(inputs, len(spec.inputs))]
        tensors += itertools.islice(outputs, len(spec.outputs))
        expected = [x.dtype for x in spec.tensors.values()]
        if [DTYPE_NAMES.get(x.dtype) for x in tensors] != expected:
            raise LaunchError(f"job {j} takes {expected}, got {[x.dtype for x in tensors]}")
        rows = zip(indices, lookups[::3], lookups[1::3], lookups[2::3], strict=True)
        mine = [strided.Lookup(table, x, bool(wraps)) for x, job, table, wraps in rows if job == j]
        yield spec, tensors, mine


def _outputs(args: Any, outs: Any, indices: Sequence[Tensor], *description: Any) -> None:
    for index in indices:
        checks.require_indices("_fused_into", index=index)


def _plan(plan: Plan, _: None, *arguments: Any) -> None:
    _launch(plan, _jobs(*arguments))


def _launch(plan: Plan, operands: Iterable[_Operands]) -> None:
    jobs, layouts, pointers, constants = [], [], [], []
    for spec, tensors, lookups in operands:
        if 0 in strided.job_shape(tensors, lookups):
            continue
        scalars = [i for i, x in enumerate(spec.inputs) if x.shape == SCALAR]
        if layout := strided.lay_out(tensors, lookups, scalars):
            jobs.append(Job(spec, tuple(x.table for x in lookups)))
            layouts.append(layout)
            pointers += [*tensors, *(x.indices for x in lookups)]
            constants += constants_of(spec, [])
        else:
            for part in strided.split(tensors, lookups):
                _launch(plan, [(spec, *part)])
    if not jobs:
        return
    kernel, tiling_class, chunk = _prepare(tuple(jobs))
    shape, chunks, arrays = strided.best_chunk(layouts, chunk), 0, []
    for layout in layouts:
        arrays += [[chunks, *layout.sizes], *layout.arrays]
        chunks += layout.chunks(shape)
    # A chunk costs about the same however few its elements.
    block_dim = min(chunks, policy_for(plan.target).vector_blocks(chunks * math.prod(shape)))
    tiling = tiling_class(chunks, *arrays, *constants)
    plan.launch(kernel, block_dim, {"Width": shape[1]}, *pointers, tiling)


define(
    Op(
        "_fused_into(Tensor[] args, Tensor(a!)[] outs, Tensor[] indices, str[] specs, "
        "int[] lookups) -> ()",
        _outputs,
        _plan,
        allows_aliasing=True,
    )
)
