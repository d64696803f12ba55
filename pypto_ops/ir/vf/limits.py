"""The scalar code that the vector unit's own scalar part cannot run.

It has no `while`, no step that is known only at run time, no conditional expression and no
division wider than 32 bits. Huawei's later compiler refuses the first three, and the last is
reported from boards.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import TypeGuard

from pypto_ops.errors import CompileError
from pypto_ops.ir import nodes as n
from pypto_ops.ir.dtypes import DataType, integer_range

_LARGEST_COUNTER = 2**16 - 1


class ScalarPlan:
    """Splits a vector function's scalar code between the core and the vector unit."""

    def __init__(self, call: n.VectorCall):
        self.setup = list(itertools.takewhile(lambda x: isinstance(x, n.Assign), call.body))
        self.body = call.body[len(self.setup) :]
        statements = list(n.walk(self.body))
        self._writes = Counter(map(n.output_of, n.walk(call.body)))
        self._counters = {x.counter for x in statements if isinstance(x, n.For)}
        self._values = {x.target: x.value for x in n.walk(call.body) if isinstance(x, n.Assign)}
        hard = dict.fromkeys(x for s in statements for x in n.inputs_of(s) if _is_hard(x))
        varying: set[n.Expr | None] = set(map(n.output_of, statements))
        varying |= {x.array for x in statements if isinstance(x, n.AssignItem)}
        varying |= {y for x in statements if isinstance(x, n.Instruction) for y in x.outputs}
        for x in statements if hard else ():
            if isinstance(x, n.Assign) and isinstance(x.target.type, DataType):
                if self._writes[x.target] == 1 and varying.isdisjoint(n.inputs_of(x)):
                    self.setup.append(x)
                    varying.remove(x.target)
        # The core computes these after the setup.
        self.hoisted = [x for x in hard if varying.isdisjoint(n.subexpressions(x))]
        # These divisions fit 32 bits.
        self.narrowed = {
            x
            for x in hard
            if _is_wide_division(x) and max(map(self._bound, (x.left, x.right))) < 2**31
        }

    def errors(self) -> Iterator[CompileError]:
        for statement in n.walk(self.body):
            left = [x for x in n.inputs_of(statement) if _is_hard(x) and x not in self.hoisted]
            if isinstance(statement, n.Loop):
                what, fix = "`while`", "use a loop over a range"
            elif isinstance(statement, n.For) and not isinstance(statement.step, n.Const):
                what, fix = "step that is known only at run time", "multiply the counter by it"
            elif any(isinstance(x, n.Select) for x in left):
                what, fix = "conditional expression that changes as it runs", "use an `if`"
            elif not self.narrowed.issuperset(left):
                what, fix = (
                    "64-bit division",
                    "convert both operands with pl.astype(x, pl.DT_INT32)",
                )
            else:
                continue
            message = f"on the Ascend 950, a vector function has no {what}"
            yield CompileError(message, fix, statement.location)

    def _bound(self, value: n.Expr, seen: frozenset[n.Expr] = frozenset()) -> float:
        """A magnitude that an integer cannot exceed."""
        match value:
            case n.Const():
                return abs(value.value)
            case n.Var() if value in self._counters:
                return _LARGEST_COUNTER
            case n.Var() if self._writes[value] == 1 and value in self._values.keys() - seen:
                return self._bound(self._values[value], seen | {value})
            case n.Convert(type=DataType.INT64):
                return self._bound(value.operand, seen)
            case n.Binary(operator="//" | "%"):
                return self._bound(value.left, seen)
            case n.Binary(operator="+" | "-" | "*"):
                a, b = self._bound(value.left, seen), self._bound(value.right, seen)
                return (a and b and a * b) if value.operator == "*" else a + b
        is_integer = isinstance(value.type, DataType) and value.type.is_int()
        return integer_range(value.type)[-1] if is_integer else math.inf


def _is_hard(value: n.Expr) -> bool:
    return isinstance(value, n.Select) or _is_wide_division(value)


def _is_wide_division(value: n.Expr) -> TypeGuard[n.Binary]:
    is_wide = value.type in (DataType.INT64, DataType.UINT64)
    return is_wide and isinstance(value, n.Binary) and value.operator in ("//", "%")
