"""Triton code before it is printed: each value is assigned once, and unused ones are dropped."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pypto_ops.ir.dtypes import DataType
from pypto_ops.targets.triton.steps import Range
from pypto_ops.targets.triton.symbolic import Scalar

Shape = tuple[int, int]


class Text:
    """An expression, with a `{}` for each operand. One that has a `name` is computed only once."""

    def __init__(self, template: str, *operands: Any, name: str | None = None):
        self.template, self.operands, self.name = template, operands, name


@dataclass(eq=False)
class Value:
    """A Triton tensor. If either side of `shape` is 1, it has one axis."""

    name: str
    dtype: DataType
    shape: Shape
    is_undefined: bool = False
    zero_outside: tuple[Scalar, Scalar] | None = None  # it is zero past these rows and columns
    # Recomputes a slice, from its first row, first column and shape. That is cheaper than a gather.
    recompute: Callable[[Scalar, Scalar, Shape], Value] | None = None
    same_as: Value | None = None  # a line and its transpose are one tensor

    @property
    def root(self) -> Value:
        return self.same_as or self


Name = Value | Scalar
Choice = tuple[Any, Any, Any]  # a name, and its two sources


@dataclass(eq=False)
class Line:
    """An assignment, or with no target a statement that has a side effect."""

    target: Name | None
    text: Text


@dataclass(eq=False)
class If:
    condition: Scalar
    results: list[Choice]
    then: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)


@dataclass(eq=False)
class Loop:
    extent: Range | Scalar
    carried: list[Choice]
    first_symbol: int  # symbols from this number on are made in the loop or after it
    may_prefetch: bool
    is_entered: bool  # whether it is sure to run at least once
    prologue: Block = field(default_factory=list)
    body: Block = field(default_factory=list)


Statement = Line | If | Loop
Block = list[Statement]


class Builder:
    def __init__(self) -> None:
        self.block: Block = []

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    def value(self, name: str, dtype: DataType, shape: Shape, text: Text, **known: Any) -> Value:
        value = Value(name, dtype, shape, **known)
        self.block.append(Line(value, text))
        return value

    def effect(self, text: Text) -> None:
        self.block.append(Line(None, text))


def live_parts(block: Block) -> set[Any]:
    """The statements, values and scalars that some effect depends on."""
    needs: dict[Any, list[Any]] = defaultdict(list)
    pending: list[Any] = []

    def add_edges(block: Block, parent: Statement | None) -> None:
        for statement in block:
            needs[statement].append(parent)
            if isinstance(statement, Line):
                (needs[statement.target] if statement.target else pending).append(statement)
                continue
            if isinstance(statement, If):
                choices = statement.results
                add_edges(statement.then + statement.otherwise, statement)
            else:
                choices = statement.carried
                add_edges(statement.prologue, parent)
                add_edges(statement.body, statement)
            for target, *sources in choices:
                needs[target] += [statement, *sources]

    add_edges(block, None)
    live = set()
    while pending:
        if (part := pending.pop()) not in live:
            live.add(part)
            pending += needs.get(part, ())
            pending += [part.root] if isinstance(part, Value) else parts_of(part)
    return live


def _products(body: Block) -> set[Name | None]:
    lines = (x for x in body if isinstance(x, Line))
    return {x.target for x in lines if x.text.template.startswith(("tl.dot(", "fp32_dot("))}


def has_product(body: Block) -> bool:
    return bool(_products(body))


def branches_on_product(body: Block) -> bool:
    """Whether a branch uses a product made before it. Triton 3.6 fails to pipeline such a loop."""
    products = _products(body)
    pending: list[Any] = [x for x in body if isinstance(x, If)]
    while pending:
        if (part := pending.pop()) in products:
            return True
        if isinstance(part, If):
            pending += part.then + part.otherwise
        elif isinstance(part, Line | Text):
            pending += parts_of(part)
    return False


def parts_of(part: Any) -> Sequence[Any]:
    """The direct operands of a statement or an expression."""
    match part:
        case Scalar():
            return part.args
        case Text():
            return part.operands
        case Line():
            return [part.text]
        case If():
            return [part.condition]
        case Loop(extent=Range() as extent):
            return [extent.start, extent.stop, extent.step, extent.counter]
        case Loop():
            return [part.extent]
    return []
