"""Warps: runs of 32 threads. Those that reach a warp op together are its *active* lanes."""

from __future__ import annotations

from typing import Any

from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir import scalars
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.ops import threads
from pypto_ops.ir.ops.threads import WARP_SIZE, Exchange
from pypto_ops.language.simt.launches import linear_thread_idx


def _exchange(exchange: Exchange, value: Any, lane: Any = 0, width: int = WARP_SIZE) -> Any:
    return builder().call(threads.warp, value, lane, exchange=exchange, width=width)


def _vote(exchange: Exchange, predicate: Any) -> Any:
    return _exchange(exchange, scalars.convert(scalars.truth(predicate), DataType.INT32))


def _lanes_from(first: int, end: int | None) -> Any:
    """The bits from `first` to `end`, which count from this lane. No end means the last lane."""
    top = 0 if end is None else scalars.binary("<<", 1 << end, lane_id())
    bits = scalars.binary("-", top, scalars.binary("<<", 1 << first, lane_id()))
    return scalars.convert(bits, DataType.UINT32)


@intrinsic
def lane_id() -> Any:
    """This thread's place in its warp."""
    return scalars.convert(scalars.binary("%", linear_thread_idx(), WARP_SIZE), DataType.INT32)


@intrinsic
def lanemask_eq() -> Any:
    """A UINT32 with the bit of this lane."""
    return _lanes_from(0, 1)


@intrinsic
def lanemask_ge() -> Any:
    """The bits of this lane and those above it."""
    return _lanes_from(0, None)


@intrinsic
def lanemask_gt() -> Any:
    """The bits of the lanes above this one."""
    return _lanes_from(1, None)


@intrinsic
def lanemask_le() -> Any:
    """The bits of this lane and those below it."""
    return scalars.unary("~", lanemask_gt())


@intrinsic
def lanemask_lt() -> Any:
    """The bits of the lanes below this one."""
    return scalars.unary("~", lanemask_ge())


@intrinsic
def warp_active_mask() -> Any:
    """A bit for each lane that reaches this call together with this one: the active lanes."""
    return warp_ballot(True)


@intrinsic
def warp_all(predicate: Any) -> Any:
    """1 if `predicate` holds in every active lane, and else 0."""
    return _vote(Exchange.all, predicate)


@intrinsic
def warp_any(predicate: Any) -> Any:
    """1 if `predicate` holds in some active lane, and else 0."""
    return _vote(Exchange.any, predicate)


@intrinsic
def warp_ballot(predicate: Any) -> Any:
    """A bit for each active lane in which `predicate` holds."""
    return _vote(Exchange.ballot, predicate)


@intrinsic
def warp_shfl(value: Any, src_lane: Any, width: int = WARP_SIZE) -> Any:
    """The `value` of lane `src_lane`, counted within each `width` lanes. It must be active."""
    return _exchange(Exchange.shfl, value, src_lane, width)


@intrinsic
def warp_shfl_up(value: Any, delta: Any, width: int = WARP_SIZE) -> Any:
    """The `value` from `delta` lanes below, or this lane's own if that is outside its `width`."""
    return _exchange(Exchange.shfl_up, value, delta, width)


@intrinsic
def warp_shfl_down(value: Any, delta: Any, width: int = WARP_SIZE) -> Any:
    """As `warp_shfl_up`, from `delta` lanes above."""
    return _exchange(Exchange.shfl_down, value, delta, width)


@intrinsic
def warp_shfl_xor(value: Any, lane_mask: Any, width: int = WARP_SIZE) -> Any:
    """The `value` of lane `lane_id() ^ lane_mask`, or its own if that is in a later `width`."""
    return _exchange(Exchange.shfl_xor, value, lane_mask, width)


@intrinsic
def warp_reduce_add(value: Any) -> Any:
    """The sum of the active lanes' values."""
    return _exchange(Exchange.reduce_add, value)


@intrinsic
def warp_reduce_max(value: Any) -> Any:
    """The largest of the active lanes' values."""
    return _exchange(Exchange.reduce_max, value)


@intrinsic
def warp_reduce_min(value: Any) -> Any:
    """The smallest of the active lanes' values."""
    return _exchange(Exchange.reduce_min, value)
