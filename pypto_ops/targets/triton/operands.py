"""The context in which one op is lowered. It reads and writes tiles as Triton values."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import MemorySpace
from pypto_ops.targets.triton import symbolic, values
from pypto_ops.targets.triton.code import Builder, Shape, Text, Value
from pypto_ops.targets.triton.facts import Facts
from pypto_ops.targets.triton.memory import Memory, Place, ReadRequest
from pypto_ops.targets.triton.printer import typed
from pypto_ops.targets.triton.steps import Call, Tile, refusal
from pypto_ops.targets.triton.symbolic import ONE, ZERO, Scalar

FP32 = DataType.FP32
HALVES = (DataType.FP16, DataType.BF16)
Extent = tuple[Scalar, Scalar]


@dataclass(frozen=True)
class Traits:
    """Choices that hold for a whole kernel."""

    pointers: dict[int, str]  # by their position among the parameters
    aliased: frozenset[int]  # the pointers whose memory is both read and written
    min_dot_size: int  # the smallest side for `tl.dot`, or 1 in a kernel with no matmul
    approximates: bool  # whether exp, division and roots may be off by a few units of fp32


@dataclass
class Site:
    call: Call
    code: Builder
    memory: Memory
    traits: Traits

    @property
    def facts(self) -> Facts:
        return self.call.facts

    def side(self, tile: Tile, axis: int, extent: Scalar) -> int:
        limit, least = tile.type.shape[axis], self.traits.min_dot_size
        if tile.type.target_memory in (MemorySpace.Vec, MemorySpace.Bias):
            least = 1 if extent is ONE else min(least, values.power_of_two(limit))
        return values.capacity(extent, limit, least, self.facts)

    def shape(self, tile: Tile, extent: Extent | None = None) -> Shape:
        """The shape of a value that can hold `extent`, which by default is the valid shape."""
        rows, cols = extent or (tile.rows, tile.cols)
        return self.side(tile, 0, rows), self.side(tile, 1, cols)

    def read(
        self,
        tile: Tile,
        extent: Extent,
        shape: Shape,
        at: Extent = (ZERO, ZERO),
        as_bits: bool = False,
    ) -> Value:
        (row, col), (rows, cols) = self._corners(tile, extent, at, as_bits)
        whole = (
            shape[0] if row is ZERO else self.side(tile, 0, rows),
            shape[1] if col is ZERO else self.side(tile, 1, cols),
        )
        request = ReadRequest(Place.of(tile, as_bits), rows, cols, whole, self.call.op.location)
        found = self.memory.read(request, self.facts)
        return values.part_of(self.code, found, shape, row, col)

    def write(self, tile: Tile, extent: Extent, value: Value, at: Extent = (ZERO, ZERO)) -> None:
        as_bits = value.dtype is DataType.BOOL and tile.type.dtype is not DataType.BOOL
        self.memory.write(Place.of(tile, as_bits), *self._corners(tile, extent, at, as_bits), value)

    def _corners(
        self, tile: Tile, extent: Extent, at: Extent, as_bits: bool
    ) -> tuple[Extent, Extent]:
        starts = (tile.row + at[0], tile.col + at[1])
        stops = (starts[0] + extent[0], starts[1] + extent[1])
        if as_bits and tile.col is not ZERO:
            raise refusal("a mask in a slice of a tile's columns")
        for axis, start in enumerate((tile.row, tile.col)):
            if start is not ZERO and not self.facts.ask(stops[axis] <= tile.type.shape[axis]):
                if not self.facts.proves(extent[axis] <= 0):
                    raise refusal(
                        f"a slice of {tile.name} that may reach past the tile's edge",
                        fix="give the op's other tiles the slice's own valid shape",
                    )
        return starts, stops

    def operand(self, operand: Tile | Scalar, like: Tile, extent: Extent, shape: Shape) -> Any:
        """A tile or a scalar for arithmetic. The 16-bit floats are computed in fp32."""
        dtype = like.type.dtype
        if isinstance(operand, Tile):
            return widened(self.read(operand, extent, shape), dtype)
        number = symbolic.convert(operand, FP32 if dtype.is_float() else dtype)
        if dtype in HALVES:
            return widened(Text("{}.to({})", typed(number), dtype), dtype)
        return number if dtype is FP32 else typed(number)

    def result(self, tile: Tile, extent: Extent, shape: Shape, text: Text) -> None:
        """Writes the outcome of arithmetic, rounded once."""
        dtype = tile.type.dtype
        text = Text("({}).to({})", text, dtype) if dtype in HALVES else text
        self.write(tile, extent, self.code.value(tile.name, dtype, shape, text))


def widened(operand: Any, dtype: DataType) -> Any:
    return Text("{}.to(tl.float32)", operand) if dtype in HALVES else operand


def retyped(tile: Tile, **changes: Any) -> Tile:
    kind = copy.copy(tile.type)
    vars(kind).update(changes)
    return replace(tile, type=kind)
