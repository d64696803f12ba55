"""A kernel as one sequential program, whose scalars and valid shapes are formulas."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pypto_ops.errors import CompileError, Location
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import TensorLayout
from pypto_ops.ir.nodes import Op
from pypto_ops.ir.tile_type import TileType
from pypto_ops.targets.triton.facts import Facts
from pypto_ops.targets.triton.symbolic import Scalar

CUBE, FIRST_VECTOR, SECOND_VECTOR = 0, 1, 2


def refusal(what: str, fix: str | None = None, location: Location | None = None) -> CompileError:
    return CompileError(f"the triton target cannot express {what}", fix, location)


@dataclass(frozen=True)
class Tile:
    """A tile as one op sees it. A slice starts at `row` and `col` of the tile at `address`."""

    name: str
    type: TileType
    owners: tuple[int, ...]  # two, if a cube core names a tile of its vector cores
    address: Scalar
    addresses: tuple[int, ...]  # those that `address` can be
    row: Scalar
    col: Scalar
    rows: Scalar
    cols: Scalar


@dataclass(frozen=True)
class Tensor:
    position: int  # of the parameter that it points into
    byte_offset: Scalar
    dtype: DataType
    sizes: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    layout: TensorLayout


@dataclass
class Call:
    """One op. While `restarts` holds, a `matmul_acc` starts from zero and not its accumulator."""

    op: Op
    args: dict[str, Any]
    facts: Facts
    result: Scalar | None = None
    restarts: Scalar | None = None


@dataclass
class Body:
    steps: list[Step]
    facts: Facts  # at its end


Choice = tuple[Scalar, Scalar, Scalar]  # a symbol, and its two sources


@dataclass
class Branch:
    condition: Scalar
    then: Body
    otherwise: Body
    results: list[Choice]
    first_symbol: int  # symbols from this number on are made in the branch or after it


@dataclass
class Range:
    counter: Scalar
    start: Scalar
    stop: Scalar
    step: Scalar

    def is_first(self, condition: Scalar, facts: Facts) -> bool | None:
        """True if `condition` means "this is the first iteration", and False if the opposite."""
        if not facts.proves(self.step > 0):
            return None
        first = facts.assume(self.counter <= self.start).decide(condition)
        later = facts.assume(self.counter > self.start).decide(condition)
        return first if later is not None and first is not later else None


@dataclass
class Repeat:
    """Runs over a range, or until a carried symbol is true."""

    extent: Range | Scalar
    body: Body
    before: Facts
    is_entered: bool  # whether it is sure to run at least once
    first_symbol: int
    # Each loop-carried symbol, with its initial value and its value after an iteration.
    carried: list[Choice] = field(default_factory=list)


Step = Call | Branch | Repeat


def calls_in(*bodies: Body) -> Iterator[Call]:
    for step in (step for body in bodies for step in body.steps):
        if isinstance(step, Call):
            yield step
        elif isinstance(step, Branch):
            yield from calls_in(step.then, step.otherwise)
        else:
            yield from calls_in(step.body)
