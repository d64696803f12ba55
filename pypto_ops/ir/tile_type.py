"""`TileType`, and the rules for a tile's shape and layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.ir.dtypes import DataType, require_supported, size_of
from pypto_ops.ir.enums import MEMORIES, MemorySpace, TensorLayout, TilePad

FRACTAL_ROWS = 16
BLOCK_BYTES = 32
MX_LAYOUTS = (TensorLayout.ZZ, TensorLayout.NN)
_SCALING = MemorySpace.Scaling


def is_int(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool)


def elements_per_block(dtype: DataType) -> int:
    """C0: the width of a fractal, in elements, or in pairs of 4-bit ones."""
    return BLOCK_BYTES // size_of(dtype)


@dataclass(frozen=True, init=False)
class TileType:
    """Describes a two-dimensional tile. `make_tile` or `make_tile_group` gives it an address.

    Args:
        shape: Rows and columns, known at compile time. They fix the footprint and the pitch.
        dtype: The element type.
        target_memory: The buffer that holds the tile.
        valid_shape: How much of the tile its ops touch at first. -1 or None means all of it.
            `set_validshape` changes it.
        layout: By default ND in Vec, Bias and Scaling; NZ in Mat, Left and Acc; ZN in Right.
        fractal: Bytes per fractal: 1024 in Acc and 512 elsewhere.
        pad: A `TilePad`, or its number.
        compact: 1 takes the pitch of a fractal layout from the valid shape, rounded up to 16, in
            place of `shape`. 2 adds one row to that pitch. Neither changes the pitch in Mat.
    """

    shape: tuple[int, int]
    dtype: DataType
    target_memory: MemorySpace
    valid_shape: tuple[int, int]
    layout: TensorLayout
    fractal: int
    pad: TilePad
    compact: int

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DataType,
        target_memory: MemorySpace = MemorySpace.Vec,
        valid_shape: Sequence[int] | None = None,
        layout: TensorLayout | None = None,
        fractal: int | None = None,
        pad: TilePad | int | None = None,
        compact: int | None = None,
    ):
        _require(dtype, DataType, "dtype")
        _require(target_memory, MemorySpace, "target_memory")
        if target_memory is MemorySpace.DDR:
            raise CompileError("a tile lives on the chip, and not in MemorySpace.DDR")
        size = _pair(shape, "shape", "scale tile" if target_memory is _SCALING else "tile")
        if min(size) < 1:
            raise CompileError(f"a tile's shape must be positive, got {list(size)}")
        if compact is not None and not (is_int(compact) and 0 <= compact <= 2):
            raise CompileError(f"compact must be None, 0, 1 or 2, got {compact!r}")
        layout = _layout(layout, size, dtype, target_memory)
        self.__dict__.update(
            shape=size,
            dtype=dtype,
            target_memory=target_memory,
            valid_shape=_valid_shape(valid_shape, size),
            layout=layout,
            fractal=_fractal(fractal, layout, target_memory),
            pad=_pad(pad),
            compact=compact or 0,
        )

    def __str__(self) -> str:
        return f"{self.target_memory.name} {list(self.shape)} {self.dtype} {self.layout.name}"


def pitch_mode(tile: TileType) -> int:
    """The `compact` that takes effect. Transfers into and out of L1 take its pitch from `shape`."""
    return 0 if tile.target_memory is MemorySpace.Mat else tile.compact


def reserved_bytes(tile: TileType) -> int:
    return tile.shape[0] * tile.shape[1] * size_of(tile.dtype)


def initial_valid_shape(tile: TileType) -> tuple[int, int]:
    rows, cols = (
        full if n < 0 else n for n, full in zip(tile.valid_shape, tile.shape, strict=True)
    )
    return rows, cols


def check_allocatable(tile: TileType) -> None:
    """The rules that apply once a type is given memory."""
    require_supported(tile.dtype)
    space = tile.target_memory
    if tile.layout in MX_LAYOUTS:
        _check_mx_scales(tile)
        return
    if space is _SCALING and (tile.shape[0] != 1 or tile.shape[1] % 16):
        raise CompileError(
            "a scale tile has the shape [1, N], with row == 1 and N a multiple of 16, "
            f"got {list(tile.shape)}"
        )
    if space is MemorySpace.Acc and tile.dtype not in (DataType.FP32, DataType.INT32):
        raise CompileError(f"an Acc tile holds DT_FP32 or DT_INT32, got {tile.dtype}")

    by_rows = tile.layout in (TensorLayout.ND, TensorLayout.NZ)
    lines, length = tile.shape if by_rows else tile.shape[::-1]
    across, along = ("rows", "columns") if by_rows else ("columns", "rows")
    bits = tile.dtype.get_bit()
    unit = FRACTAL_ROWS if space is MemorySpace.Acc else 8 * BLOCK_BYTES // bits
    if length % unit:
        raise CompileError(
            f"a {tile} tile needs a multiple of {unit} {along} "
            f"({unit * bits // 8} bytes), got {length}",
            fix="round the shape up, and give the real extent as the valid shape",
        )
    is_fractal = tile.layout in (TensorLayout.NZ, TensorLayout.ZN)
    if is_fractal and space is not MemorySpace.Vec and lines != 1 and lines % FRACTAL_ROWS:
        raise CompileError(
            f"a {tile} tile needs a multiple of {FRACTAL_ROWS} {across}, got {lines}",
            fix="round the shape up, and give the real extent as the valid shape",
        )


def _check_mx_scales(tile: TileType) -> None:
    if tile.dtype is not DataType.FP8E8M0:
        raise CompileError(f"a {tile.target_memory.name} tile holds DT_FP8E8M0, got {tile.dtype}")
    units = (FRACTAL_ROWS, 2) if tile.layout is TensorLayout.ZZ else (2, FRACTAL_ROWS)
    if any(size % unit for size, unit in zip(tile.shape, units, strict=True)):
        raise CompileError(f"the shape of a {tile} tile must be a multiple of {list(units)}")


def _require(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise CompileTypeError(f"{name} must be a pl.{kind.__name__}, got {value!r}")


def _pair(value: Any, name: str, owner: str = "tile") -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise CompileError(f"a {owner} must be 2D: {name} needs two integers, got {value!r}")
    if not all(is_int(n) for n in value):
        raise CompileTypeError(
            f"a tile's {name} must be integers known at compile time, got {list(value)!r}",
            fix="declare the largest shape, and narrow it at run time with pl.set_validshape",
        )
    return value[0], value[1]


def _valid_shape(value: Sequence[int] | None, shape: tuple[int, int]) -> tuple[int, int]:
    if value is None:
        return -1, -1
    valid = _pair(value, "valid_shape")
    if not all(n == -1 or 0 < n <= full for n, full in zip(valid, shape, strict=True)):
        raise CompileError(
            f"valid_shape {list(valid)} must be -1, or positive and within the shape {list(shape)}"
        )
    return valid


def _layout(
    layout: TensorLayout | None, shape: tuple[int, int], dtype: DataType, space: MemorySpace
) -> TensorLayout:
    allowed = MEMORIES[space].layouts
    if layout is None:
        # A single column cannot be row-major: its rows would not fill a 32-byte block.
        return TensorLayout.DN if space is MemorySpace.Vec and shape[1] == 1 else allowed[0]
    _require(layout, TensorLayout, "layout")
    if space is MemorySpace.Mat and dtype in (DataType.INT64, DataType.UINT64):
        allowed += (TensorLayout.ND,)
    if space is MemorySpace.Mat and dtype is DataType.FP8E8M0:
        allowed += MX_LAYOUTS
    if layout not in allowed:
        names = " or ".join(option.name for option in allowed)
        raise CompileError(
            f"the layout of a {space.name} tile of {dtype} must be {names}, got {layout.name}"
        )
    return layout


def _fractal(fractal: int | None, layout: TensorLayout, space: MemorySpace) -> int:
    size = 1024 if space is MemorySpace.Acc else 512
    if layout in MX_LAYOUTS:
        size = 32
    if fractal not in (None, size):
        raise CompileError(
            f"the fractal of a {space.name} {layout.name} tile is {size}, got {fractal!r}",
            fix="leave fractal out",
        )
    return size


def _pad(pad: TilePad | int | None) -> TilePad:
    if isinstance(pad, TilePad):
        return pad
    if pad is None or (is_int(pad) and 0 <= pad <= 3):
        return TilePad(pad or 0)
    raise CompileError(f"pad must be a pl.TilePad or an integer from 0 to 3, got {pad!r}")
