"""Declaring tiles, and addressing tensors by tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto_ops.errors import CompileError
from pypto_ops.frontend import tile_groups
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir import scalars
from pypto_ops.ir.enums import AtomicType, ReluPreMode, STPhase
from pypto_ops.ir.nodes import Slot, Tensor
from pypto_ops.ir.ops import memory
from pypto_ops.ir.ops.table import is_tile
from pypto_ops.ir.tile_type import TileType, is_int, reserved_bytes


@intrinsic
def make_tile(tile_type: TileType, *, addr: int, size: int | None = None) -> Any:
    """One tile at a byte address. It has no mutex id, so `auto_mutex` does not guard it."""
    group = tile_groups.declare(tile_type, addr, mutex_ids=None, depth=1)
    if size is not None and not (is_int(size) and size > 0):
        raise CompileError(f"size must be a positive constant, such as {reserved_bytes(tile_type)}")
    return Slot(tile_type, group, scalars.scalar(0))


@intrinsic
def make_tile_group(
    *,
    type: TileType,
    addrs: int | Sequence[int],
    mutex_ids: Sequence[int | Sequence[int]] | None = None,
    depth: int | None = None,
    fwd_ids: Sequence[int] | None = None,
    bwd_ids: Sequence[int] | None = None,
) -> tile_groups.GroupHandle:
    """A ring of tiles, reached by `.next()`, `.current()`, `.previous()` and `[i]`.

    Args:
        type: The type of every slot.
        addrs: A byte address for each slot, or for the first of consecutive slots.
        mutex_ids: An id from 0 to 31 for each slot, or a list of ids: `[[2, 3]]` is one slot.
        depth: The number of slots, for a group without ids.
        fwd_ids: Read only by the pipeline transform.
        bwd_ids: Read only by the pipeline transform.
    """
    group = tile_groups.declare(type, addrs, mutex_ids, depth)
    group.has_pipeline_ids = fwd_ids is not None or bwd_ids is not None
    return tile_groups.GroupHandle(group)


@intrinsic
def load_tile(
    dst_tile: Any,
    src_tensor: Any,
    tile_offsets: Sequence[Any],
    *,
    order: Sequence[int] | None = None,
) -> None:
    """As `load`, but the two axes in `order` count whole tiles, whatever the valid shape."""
    offsets = _in_elements(tile_offsets, dst_tile, src_tensor, order)
    builder().call(memory.load, dst_tile, src_tensor, offsets, order=order)


@intrinsic
def store_tile(
    dst_tensor: Any,
    src_tile: Any,
    tile_offsets: Sequence[Any],
    *,
    relu_pre_mode: ReluPreMode | None = None,
    scale: Any = None,
    order: Sequence[int] | None = None,
    atomic: AtomicType = AtomicType.AtomicNone,
    phase: STPhase | None = None,
) -> None:
    """As `store`, but the two axes in `order` count whole tiles, whatever the valid shape."""
    builder().call(
        memory.store,
        dst_tensor,
        src_tile,
        _in_elements(tile_offsets, src_tile, dst_tensor, order),
        relu_pre_mode=relu_pre_mode,
        scale=scale,
        order=order,
        atomic=atomic,
        phase=phase,
    )


def _in_elements(offsets: Any, tile: Any, tensor: Any, order: Any) -> Any:
    if not (is_tile(tile) and isinstance(tensor, Tensor) and isinstance(offsets, list | tuple)):
        return offsets  # the op's own check names the mistake
    steps = dict(zip(memory.tile_axes(tensor, order), tile.type.shape, strict=True))
    return [
        scalars.binary("*", scalars.index(offset, f"tile_offsets[{axis}]"), steps.get(axis, 1))
        for axis, offset in enumerate(offsets)
    ]
