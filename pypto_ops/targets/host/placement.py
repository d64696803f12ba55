"""Finds the tiles in L1 that can be held by rows instead of in fractals.

Rows are quicker to fill and to multiply. No kernel can tell the difference if a tile's bytes are
reached only through that tile, by ops that address it by row and column.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pypto_ops.ir import nodes as n
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import MemorySpace, TensorLayout
from pypto_ops.ir.ops.table import is_tile
from pypto_ops.ir.passes.origins import Origins
from pypto_ops.ir.tile_type import reserved_bytes

_DTYPES = (DataType.FP32, DataType.FP16, DataType.BF16)
_PLACEMENTS = {TensorLayout.NZ: "Linear", TensorLayout.ZN: "LinearTransposed"}
_BY_ROW_AND_COLUMN = {"insert", "move", "set_validshape"}


class _Slot(NamedTuple):
    """Each core kind has groups of its own, so slots are compared by their declarations."""

    address: int
    size: int
    shape: tuple[int, ...]
    dtype: DataType
    layout: TensorLayout

    def overlaps(self, other: _Slot) -> bool:
        return (
            self.address < other.address + other.size and other.address < self.address + self.size
        )


def placements(kernel: n.Kernel) -> dict[tuple[n.TileGroup, int], str]:
    """The `Placement` of each group and address that is not held as declared."""
    uses: dict[_Slot, set[str]] = {}
    for program in kernel.programs:
        for name, group in _uses(program):
            for slot in _slots(group):
                uses.setdefault(slot, set()).add(name)
    private = {
        slot
        for slot, names in uses.items()
        if "insert" in names
        and names <= _BY_ROW_AND_COLUMN
        and slot.dtype in _DTYPES
        and slot.layout in _PLACEMENTS
        and not any(other != slot and other.overlaps(slot) for other in uses)
    }
    return {
        (group, slot.address): _PLACEMENTS[slot.layout]
        for program in kernel.programs
        for group in program.groups
        for slot in _slots(group)
        if slot in private
    }


def _uses(program: n.Program) -> Iterator[tuple[str, n.TileGroup]]:
    origins = Origins(program)
    for call in n.walk(program.body):
        if isinstance(call, n.Op):
            for tile in filter(is_tile, call.args.values()):
                groups = (x for x in origins.of(tile) if isinstance(x, n.TileGroup))
                yield from ((call.definition.name, group) for group in groups)


def _slots(group: n.TileGroup) -> list[_Slot]:
    tile = group.type
    if tile.target_memory is not MemorySpace.Mat:
        return []
    declared = (reserved_bytes(tile), tuple(tile.shape), tile.dtype, tile.layout)
    return [_Slot(address, *declared) for address in group.addresses]
