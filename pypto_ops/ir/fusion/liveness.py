"""Finds which tiles may be read after each op. A value that nothing reads need not be stored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pypto_ops.ir import nodes as n
from pypto_ops.ir.enums import MemorySpace
from pypto_ops.ir.fusion.operations import Form, Operand, Operation
from pypto_ops.ir.fusion.shapes import Shape, Shapes, Tile, overlap
from pypto_ops.ir.ops.table import Role, operands


class _Read(NamedTuple):
    """A read that no write before it is yet known to cover. None means that it is not known."""

    memory: frozenset[range]
    tile: int | None
    part: tuple[Form, Shape] | None


_Live = frozenset[_Read]


class Liveness:
    def __init__(self, program: n.Program, shapes: Shapes, operations: dict[n.Stmt, Operation]):
        self._shapes, self._operations = shapes, operations
        self._after: dict[n.Stmt, _Live] = {}
        self._exposed: dict[n.Stmt, _Live] = {}  # by a loop's body, taken by itself
        self._block(program.body, frozenset(), frozenset())

    def is_read_after(self, op: n.Op, tile: Tile) -> bool:
        return any(overlap(read.memory, tile.memory) for read in self._after[op])

    def _block(self, block: n.Block, live: _Live, at_jumps: _Live) -> _Live:
        """Goes backward. `at_jumps` is what may be live where a break, continue or return lands."""
        for statement in reversed(block):
            if isinstance(statement, n.Op):
                self._after[statement] = live
                live = self._before(statement, live)
            elif isinstance(statement, n.If):
                then, otherwise = (self._block(x, live, at_jumps) for x in n.blocks_of(statement))
                live = then | otherwise
            elif isinstance(statement, n.Break | n.Continue | n.Leave):
                live = at_jumps
            elif isinstance(statement, n.Scope):
                live = self._block(statement.body, live, at_jumps | live)
            elif isinstance(statement, n.For | n.Loop | n.Threads):
                live |= self._in_next_iteration(statement)
                live |= self._block(statement.body, live, at_jumps | live)
        return live

    def _in_next_iteration(self, loop: n.For | n.Loop | n.Threads) -> _Live:
        if loop not in self._exposed:
            self._exposed[loop] = frozenset(
                _Read(read.memory, None, None) if self._varies(read, loop) else read
                for read in self._block(loop.body, frozenset(), frozenset())
            )
        return self._exposed[loop]

    def _varies(self, read: _Read, loop: n.Stmt) -> bool:
        numbers = (read.tile, *(read.part[1] if read.part else ()))
        return any(x is not None and self._shapes.varies_in(x, loop) for x in numbers)

    def _before(self, op: n.Op, live: _Live) -> _Live:
        if operation := self._operations.get(op):
            live -= {_read_of(operation.result, operation.shape)}
            return live | {_read_of(x, operation.shape) for x in operation.reads}
        if op.definition.name == "load":
            tile = self._shapes.tiles[op]["dst_tile"]
            return live - {_read_of(Operand(tile, Form.WHOLE), tile.shape)}
        return live.union(self._other_reads(op))

    def _other_reads(self, op: n.Op) -> Iterator[_Read]:
        for name, _ in operands(op, Role.READ):
            tile = self._shapes.tiles[op].get(name)
            if tile and tile.expression.type.target_memory is MemorySpace.Vec:
                is_valid_part = op.definition.name == "store"
                yield _Read(
                    tile.memory, tile.number, (Form.WHOLE, tile.shape) if is_valid_part else None
                )


def _read_of(operand: Operand, shape: Shape) -> _Read:
    return _Read(operand.tile.memory, operand.tile.number, (operand.form, shape))
