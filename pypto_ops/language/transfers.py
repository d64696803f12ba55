"""The transfers that work out their offsets, or that choose between ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto_ops.errors import CompileError
from pypto_ops.frontend import operators
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir import scalars
from pypto_ops.ir.enums import (
    AccToVecMode,
    AtomicType,
    MemorySpace,
    ReluPreMode,
    STPhase,
    TensorLayout,
)
from pypto_ops.ir.nodes import Tensor
from pypto_ops.ir.ops import memory
from pypto_ops.ir.ops.table import is_tile
from pypto_ops.ir.tile_type import MX_LAYOUTS, is_int


@intrinsic
def load(
    dst_tile: Any, src_tensor: Any, offsets: Sequence[Any], *, order: Sequence[int] | None = None
) -> None:
    """Copies the valid shape of a Vec or Mat tile from a tensor, starting at `offsets`.

    `order[i]` is the tensor axis behind the tile's axis `i`, by default the last two. A descending
    order transposes. Bits are copied as they are, and nothing is clipped at the tensor's edge.

    For a Mat tile, `order` can have three axes, of which two count as one: `[a, b, c]` runs through
    `a` and `b` down an NZ tile's rows, and `[c, a, b]` along a ZN tile's columns.

    A tensor of a 4-bit type counts pairs, in its sizes and offsets. MX scales go to a ZZ or NN tile
    from a tensor whose last axis holds a pair of them, and `order` names two of its other axes.
    """
    has_operands = is_tile(dst_tile) and isinstance(src_tensor, Tensor)
    if has_operands and isinstance(order, list | tuple) and len(order) == 3:
        _load_merged(dst_tile, src_tensor, offsets, order)
    else:
        builder().call(memory.load, dst_tile, src_tensor, offsets, order=order)


def _load_merged(tile: Any, tensor: Tensor, offsets: Any, order: Sequence[int]) -> None:
    rank = len(tensor.sizes)
    axes = [*order[1:], order[0]] if tile.type.layout is TensorLayout.ZN else list(order)
    if not all(map(is_int, axes)) or not 0 <= axes[0] < axes[1] < axes[2] < rank:
        raise CompileError(
            "three axes must be in the order [a, b, c] for an NZ tile or [c, a, b] for a ZN one, "
            f"where a < b < c < {rank}; got {list(order)}"
        )
    if not isinstance(offsets, list | tuple) or len(offsets) != rank:
        raise CompileError(f"a {rank}-D tensor needs {rank} offsets, got {offsets!r}")
    pointer = tensor.pointer
    for axis in sorted(set(range(rank)) - set(axes)):
        offset = scalars.index(offsets[axis], f"offsets[{axis}]")
        pointer = operators.advance(pointer, scalars.binary("*", offset, tensor.strides[axis]))
    sizes, strides, starts = (
        tuple(values[axis] for axis in axes) for values in (tensor.sizes, tensor.strides, offsets)
    )
    builder().call(memory.load_merged, tile, Tensor(pointer, sizes, strides, tensor.layout), starts)


@intrinsic
def load_tile(
    dst_tile: Any,
    src_tensor: Any,
    tile_offsets: Sequence[Any],
    *,
    order: Sequence[int] | None = None,
) -> None:
    """As `load`, but the two axes in `order` count whole tiles, whatever the valid shape."""
    if order is None and is_tile(dst_tile) and dst_tile.type.layout in MX_LAYOUTS:
        raise CompileError("load_tile needs an order for MX scales, such as order=[0, 1]")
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


@intrinsic
def move(
    dst_tile: Any,
    src_tile: Any,
    offset: Sequence[Any] | None = None,
    *,
    acc_to_vec_mode: AccToVecMode | None = None,
    relu_pre_mode: ReluPreMode | None = None,
    scale: Any = None,
    phase: STPhase | None = None,
) -> None:
    """Copies one tile to another, converting the layout.

    With `offset`, it extracts the destination's valid shape from a larger source, or inserts the
    source's valid shape into a larger destination. Without one, shapes that are each other's
    reverse transpose. From Vec to Mat, between NZ and ZN, it is `insert`, which transposes too.
    A dual mode always splits the source's valid shape, so narrow that before giving an `offset`.

    Values that leave an Acc tile are converted and scaled as by `store`. A move between cores
    signals nothing: follow it with `set_cross_core`.
    """
    options = {
        "acc_to_vec_mode": acc_to_vec_mode,
        "relu_pre_mode": relu_pre_mode,
        "scale": scale,
        "phase": phase,
    }
    is_plain = all(value is None for value in options.values())
    if is_plain and _places_fractals(dst_tile, src_tile, offset is not None):
        builder().call(memory.insert, dst_tile, src_tile, (0, 0) if offset is None else offset)
    else:
        builder().call(memory.move, dst_tile, src_tile, offset, **options)


def _places_fractals(dst_tile: Any, src_tile: Any, has_offset: bool) -> bool:
    if not (is_tile(dst_tile) and is_tile(src_tile)):
        return False
    dst, src = dst_tile.type, src_tile.type
    if (src.target_memory, dst.target_memory) != (MemorySpace.Vec, MemorySpace.Mat):
        return False
    room = dst.shape[::-1]
    holds = all(a >= b for a, b in zip(room, src.shape, strict=True))
    is_turned = {dst.layout, src.layout} == {TensorLayout.NZ, TensorLayout.ZN}
    return is_turned and (holds if has_offset else room == src.shape)


def _in_elements(offsets: Any, tile: Any, tensor: Any, order: Any) -> Any:
    if not (is_tile(tile) and isinstance(tensor, Tensor) and isinstance(offsets, list | tuple)):
        return offsets  # the op's own check names the mistake
    steps = dict(zip(memory.tile_axes(tensor, order, tile.type), tile.type.shape, strict=True))
    return [
        scalars.binary("*", scalars.index(offset, f"tile_offsets[{axis}]"), steps.get(axis, 1))
        for axis, offset in enumerate(offsets)
    ]
