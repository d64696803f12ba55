"""Which parameters a pointer, and which groups a tile, may refer to."""

from __future__ import annotations

from collections import defaultdict

from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.nodes import (
    Advance,
    Assign,
    Convert,
    Expr,
    Kernel,
    Op,
    Param,
    Program,
    Select,
    Slot,
    Tensor,
    TileGroup,
    walk,
)
from pypto_ops.ir.ops.table import Role, operands


class Origins:
    """A flow-insensitive alias analysis: its answers hold on every path through the program."""

    def __init__(self, program: Program):
        self._sources: dict[Expr | TileGroup, list[Expr]] = defaultdict(list)
        for statement in walk(program.body):
            if isinstance(statement, Assign):
                self._sources[statement.target].append(statement.value)
            elif isinstance(statement, Op) and "view" in statement.args:
                self._sources[statement.args["view"].group].append(statement.args["tile"])

    def of(self, value: Expr, through_views: bool = True) -> set[Param | TileGroup]:
        """With `through_views`, a view counts as the groups that it points into."""
        found: set[Param | TileGroup] = set()
        pending, seen = [value], set()
        while pending:
            current = pending.pop()
            if current in seen:
                continue
            seen.add(current)
            match current:
                case Param():
                    found.add(current)
                case Slot(group=group) if group.addresses or not through_views:
                    found.add(group)
                case Slot(group=view):
                    pending += self._sources[view]
                case Advance(pointer=inner) | Convert(operand=inner):
                    pending.append(inner)
                case Select():
                    pending += [current.if_true, current.if_false]
                case _:
                    pending += self._sources[current]
        return found


def written_params(kernel: Kernel) -> set[Param]:
    """The pointer parameters that the kernel may write through."""
    return set(accessed_dtypes(kernel, Role.WRITE))


def read_params(kernel: Kernel) -> set[Param]:
    return set(accessed_dtypes(kernel, Role.READ))


def accessed_dtypes(
    kernel: Kernel, use: Role = Role.READ | Role.WRITE
) -> dict[Param, set[DataType]]:
    """For each pointer parameter that is accessed, the dtypes with which it is accessed."""
    found: dict[Param, set[DataType]] = {}
    for program in kernel.programs:
        origins = Origins(program)
        for call in walk(program.body):
            if not isinstance(call, Op):
                continue
            for _, value in operands(call, use):
                for origin in origins.of(value.pointer) if isinstance(value, Tensor) else ():
                    if isinstance(origin, Param):
                        found.setdefault(origin, set()).add(value.dtype)
    return found
