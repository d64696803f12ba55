"""Value numbering for tiles and their valid shapes.

Two expressions that get one *number* are sure to have one value. So two ops whose tiles have one
number work on the same slot, and two whose valid shapes have the same numbers cover the same
elements, although neither is known until the kernel runs.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from pypto_ops.ir import nodes as n
from pypto_ops.ir import scalars
from pypto_ops.ir.enums import TensorLayout
from pypto_ops.ir.ops.table import Role, is_tile, operands
from pypto_ops.ir.passes.origins import Origins
from pypto_ops.ir.tile_type import elements_per_block, initial_valid_shape, reserved_bytes

Shape = tuple[int, int]  # the numbers of the rows and of the columns


class Tile(NamedTuple):
    """A tile operand, as it is when its op runs."""

    expression: Any
    number: int
    shape: Shape
    memory: frozenset[range]  # the bytes that it may take
    is_aligned: bool  # sure to start at a multiple of 32 bytes, which a slice need not

    def may_overlap(self, other: Tile) -> bool:
        return overlap(self.memory, other.memory)


def overlap(these: frozenset[range], those: frozenset[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)


@dataclass
class _Facts:
    values: dict[Hashable, int]  # of variables, and of the place that each view points at
    shapes: dict[int, Shape]  # by the tile's number

    def copy(self) -> _Facts:
        return _Facts(dict(self.values), dict(self.shapes))


class Shapes:
    def __init__(self, program: n.Program):
        self.origins = Origins(program)
        self.tiles: dict[n.Op, dict[str, Tile]] = {}  # by the name of the parameter
        self._numbers: dict[Hashable, int] = {}
        self._constants: dict[int, int] = {}
        self._factors: dict[int, int] = {}  # that an integer is sure to have
        self._aligned_views: set[int] = set()
        # For each number, the newest unknown that it depends on. Unknowns are numbered in order.
        self._newest_unknown: list[int] = []
        self._first_unknown: dict[n.Stmt, int] = {}  # of each loop
        self._slots: dict[int, tuple[n.TileGroup, int]] = {}  # the tiles that are one known slot
        self._groups: dict[int, set[Any]] = {}  # that each tile may be a slot of
        self._reshaped = self._reshaped_in(program.body)
        self._block(program.body, _Facts({}, {}))

    def number_of(self, constant: int) -> int:
        return self._number(scalars.scalar(constant), _Facts({}, {}))

    def constant(self, number: int) -> int | None:
        return self._constants.get(number)

    def varies_in(self, number: int, loop: n.Stmt) -> bool:
        """Whether the number may stand for another value in the loop's next iteration."""
        return self._newest_unknown[number] >= self._first_unknown[loop]

    def _block(self, block: n.Block, facts: _Facts) -> None:
        for statement in block:
            if isinstance(statement, n.Assign):
                facts.values[statement.target] = self._number(statement.value, facts)
            elif isinstance(statement, n.Op):
                self._op(statement, facts)
            elif isinstance(statement, n.If):
                other = facts.copy()
                self._block(statement.then, facts)
                self._block(statement.otherwise, other)
                facts.values = dict(facts.values.items() & other.values.items())
                facts.shapes = dict(facts.shapes.items() & other.shapes.items())
            elif bodies := n.blocks_of(statement):
                # A body may repeat, or stop anywhere. Only what it never changes is known.
                self._first_unknown[statement] = len(self._newest_unknown)
                self._forget(statement, facts)
                inside = facts.copy()
                if isinstance(statement, n.For):
                    counter = inside.values[statement.counter] = self._unknown()
                    terms = (self._factor(x, facts) for x in (statement.start, statement.step))
                    self._factors[counter] = math.gcd(*terms)
                self._block(bodies[0], inside)

    def _forget(self, statement: n.Stmt, facts: _Facts) -> None:
        for inner in n.walk([statement]):
            facts.values.pop(n.output_of(inner), None)
            if isinstance(inner, n.Op) and "view" in inner.args:
                facts.values.pop(inner.args["view"].group, None)
        reshaped = self._reshaped_in([statement])
        facts.shapes = {k: v for k, v in facts.shapes.items() if not self._groups[k] & reshaped}

    def _reshaped_in(self, block: n.Block) -> set[Any]:
        """The groups whose valid shapes the block may change."""
        groups: set[Any] = set()
        for op in n.walk(block):
            if isinstance(op, n.Op) and "view" in op.args:
                groups.add(op.args["view"].group)
            elif isinstance(op, n.Op) and op.definition.name == "set_validshape":
                groups |= self.origins.of(op.args["tile"], through_views=False)
        return groups

    def _op(self, op: n.Op, facts: _Facts) -> None:
        assert op not in self.tiles
        self.tiles[op] = {
            name: self._tile(value, facts)
            for name, value in operands(op, Role.TILE)
            if is_tile(value)
        }
        if "view" in op.args:
            is_aligned = self.tiles[op]["tile"].is_aligned and self._keeps_alignment(op, facts)
            view = facts.values[op.args["view"].group] = self._unknown()
            self._aligned_views |= {view} if is_aligned else set()
            self._reshape(self._tile(op.args["view"], facts).number, op.args.get("shape"), facts)
        elif op.definition.name == "set_validshape":
            self._reshape(self.tiles[op]["tile"].number, op.args["shape"], facts)
        if op.definition.name == "valid_size" and isinstance(op.args["axis"], n.Const):
            facts.values[op.result] = self.tiles[op]["tile"].shape[int(op.args["axis"].value)]
        elif op.result is not None:
            facts.values[op.result] = self._unknown()

    def _keeps_alignment(self, op: n.Op, facts: _Facts) -> bool:
        if "start" not in op.args:
            return True
        kind = op.args["tile"].type
        start = op.args["start"][kind.layout is TensorLayout.ND]
        return self._factor(start, facts) % elements_per_block(kind.dtype) == 0

    def _factor(self, value: n.Expr, facts: _Facts) -> int:
        return self._factors.get(self._number(value, facts), 1)

    def _reshape(self, tile: int, sizes: tuple[n.Expr, ...] | None, facts: _Facts) -> None:
        rows, cols = (self._number(x, facts) for x in sizes) if sizes else self._unknown_shape()
        facts.shapes = {
            other: shape
            for other, shape in facts.shapes.items()
            if shape == (rows, cols) or not self._may_be_one_slot(tile, other)
        }
        facts.shapes[tile] = rows, cols

    def _may_be_one_slot(self, a: int, b: int) -> bool:
        if a in self._slots and b in self._slots:
            return a == b
        return bool(self._groups[a] & self._groups[b])

    def _tile(self, value: n.Expr, facts: _Facts) -> Tile:
        number = self._number(value, facts)
        groups: set[Any] = self.origins.of(value, through_views=False)
        self._groups.setdefault(number, groups)
        if number not in facts.shapes:
            facts.shapes[number] = self._shared_shape(groups, facts) or self._unknown_shape()
        if number in self._slots:
            group, index = self._slots[number]
            places = [(group, group.addresses[index])]
        else:
            owners: set[Any] = self.origins.of(value)
            places = [(group, address) for group in owners for address in group.addresses]
        memory = frozenset(range(at, at + reserved_bytes(group.type)) for group, at in places)
        is_aligned = number in self._aligned_views or all(group.addresses for group in groups)
        return Tile(value, number, facts.shapes[number], memory, is_aligned)

    def _shared_shape(self, groups: set[n.TileGroup], facts: _Facts) -> Shape | None:
        """The valid shape that every slot of these groups has, if there is one."""
        shapes: set[Shape | None] = set()
        for group in groups:
            if group in self._reshaped:
                slots = (self._slot(group, index) for index in range(len(group.addresses)))
                shapes |= set(map(facts.shapes.get, slots)) or {None}
            else:
                rows, cols = map(self.number_of, initial_valid_shape(group.type))
                shapes.add((rows, cols))
        return shapes.pop() if len(shapes) == 1 else None

    def _number(self, value: Any, facts: _Facts) -> int:
        match value:
            case n.Const():
                number = self._intern((value.type, repr(value.value)))
                if isinstance(value.value, int):
                    self._constants[number] = self._factors[number] = value.value
                return number
            case n.Var():
                return self._value_of(value, facts)
            case n.Slot(group=group) if not group.addresses:
                return self._value_of(group, facts)
            case n.Slot(group=group):
                index = self._number(value.index, facts)
                known = 0 if len(group.addresses) == 1 else self.constant(index)
                if known is not None and 0 <= known < len(group.addresses):
                    return self._slot(group, known)
                return self._intern(group, index)
            case n.Bounded():
                return self._number(value.index, facts)
            case n.Binary(operator="+" | "-" | "*", type=scalars.INT64):
                sides = [self._number(x, facts) for x in (value.left, value.right)]
                a, b = (self._factors.get(x, 1) for x in sides)
                number = self._intern(value.operator, *sides)
                self._factors[number] = a * b if value.operator == "*" else math.gcd(a, b)
                return number
            case n.Array():
                return self._unknown()
            case n.Expr() if not isinstance(value, n.Param):
                parts = (self._number(getattr(value, x.name), facts) for x in fields(value))
                return self._intern(type(value).__name__, *parts)
            case tuple():
                return self._intern("tuple", *(self._number(x, facts) for x in value))
        return self._intern(value)

    def _value_of(self, name: Hashable, facts: _Facts) -> int:
        if name not in facts.values:
            facts.values[name] = self._unknown()
        return facts.values[name]

    def _slot(self, group: n.TileGroup, index: int) -> int:
        number = self._intern(group, self.number_of(index))
        self._slots[number] = group, index
        return number

    def _intern(self, label: Hashable, *parts: int) -> int:
        if (label, parts) not in self._numbers:
            self._numbers[label, parts] = len(self._newest_unknown)
            self._newest_unknown.append(max((self._newest_unknown[x] for x in parts), default=-1))
        return self._numbers[label, parts]

    def _unknown(self) -> int:
        self._newest_unknown.append(number := len(self._newest_unknown))
        return number

    def _unknown_shape(self) -> Shape:
        return self._unknown(), self._unknown()
