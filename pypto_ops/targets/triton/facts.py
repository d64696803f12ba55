"""What is known at one place in a program, and a prover of inequalities from that.

The prover may fail on a true claim, but never proves a false one, provided that index arithmetic
does not overflow 64 bits.

Some questions depend on launch values alone. Those are answered from the launch that caused the
compilation, and each answer becomes a *guard*: the code serves only launches that give the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pypto_ops.targets.triton import symbolic
from pypto_ops.targets.triton.symbolic import BOOL, ONE, TRUE, ZERO, Scalar, linear, negate

Linear = tuple[dict[Scalar, int], int]
_MAX_DEPTH = 10
_MAX_STEPS = 200


class Guards:
    def __init__(self, values: Sequence[Any] | None):
        """Without `values`, nothing is assumed about the launch."""
        self.values = values
        self.conditions: dict[Scalar, None] = {}
        self.bounds: list[Scalar] = []

    def answer(self, condition: Scalar) -> bool | None:
        if self.values is None or not condition.is_known_at_launch:
            return None
        holds = bool(symbolic.evaluate(condition, self.values))
        guard = condition if holds else negate(condition)
        if guard is not TRUE and guard not in self.conditions:
            self.conditions[guard] = None
            self.bounds += _implied(guard)
        return holds


class Facts:
    """`truths` are conditions that hold, and `bounds` are formulas that are not negative."""

    def __init__(
        self,
        guards: Guards,
        truths: frozenset[Scalar] = frozenset(),
        bounds: tuple[Scalar, ...] = (),
    ):
        self.guards = guards
        self._truths = truths
        self._bounds = bounds
        self._proved: dict[tuple[Scalar, int], bool] = {}

    def assume(self, *conditions: Scalar) -> Facts:
        new = [x for x in conditions if x is not TRUE and x not in self._truths]
        if not new:
            return self
        bounds = (*self._bounds, *(bound for x in new for bound in _implied(x)))
        result = Facts(self.guards, self._truths.union(new), bounds)
        result._proved = {claim: True for claim, holds in self._proved.items() if holds}
        return result.assume(*(part for x in new if x.op == "and" for part in x.args))

    def proves(self, condition: Scalar) -> bool:
        if condition is TRUE or condition in self._truths or condition in self.guards.conditions:
            return True
        match condition.op, condition.args:
            case ">=0", (value,):
                return self._is_nonnegative(value)
            case "==0", (value,):
                return self.proves(value >= 0) and self.proves(value <= 0)
            case "not", (inner,) if inner.op == "==0":
                return self.proves(inner.args[0] > 0) or self.proves(inner.args[0] < 0)
            case "and" | "or", parts:
                return (all if condition.op == "and" else any)(map(self.proves, parts))
        return False

    def decide(self, condition: Scalar) -> bool | None:
        return True if self.proves(condition) else False if self.proves(negate(condition)) else None

    def ask(self, condition: Scalar) -> bool | None:
        """As `decide`, but it may add a guard."""
        answer = self.guards.answer(condition)
        return self.decide(condition) if answer is None else answer

    def same(self, a: Scalar, b: Scalar) -> bool:
        return a is b or (a.dtype is not BOOL and self.proves(symbolic.equal(a, b)))

    def resolve(self, value: Scalar) -> Scalar:
        """Simplifies the selects in `value` whose conditions are known here."""
        while value.op == "select" and (taken := self.decide(value.args[0])) is not None:
            value = value.args[1 if taken else 2]
        return value

    def minimum(self, a: Scalar, b: Scalar) -> Scalar:
        for less, more in ((a, b), (b, a)):
            if self.proves(less <= more) or self._is_whole_tiles(more, less):
                return less
        return symbolic.apply("min", a, b)

    def _is_whole_tiles(self, rest: Scalar, tile: Scalar) -> bool:
        """Whether `rest` is a positive multiple of `tile`, as it is if a length has no tail."""
        if tile.op != "const" or tile.data < 2 or rest.is_known_at_launch:
            return False
        terms, offset = linear(rest)
        length = symbolic.total({x: n for x, n in terms.items() if n % tile.data}, offset)
        if not (length.is_known_at_launch and self.proves(rest > 0)):
            return False
        return bool(self.ask(symbolic.equal(symbolic.apply("%", length, tile), 0)))

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        return (
            a if self.proves(a >= b) else b if self.proves(b >= a) else symbolic.apply("max", a, b)
        )

    def divide(self, op: str, a: Scalar, b: Scalar) -> Scalar:
        """`a // b` or `a % b`."""
        if op == "//" and a.op == "*" and b.op == "symbol" and self.proves(b > 0):
            # With a block for each piece of work, `count * block // blocks` is the block.
            for factor, other in (a.args, a.args[::-1]):
                if self.guards.answer(symbolic.equal(factor, b)):
                    return other
        terms, offset = linear(a)
        if b.op == "const" and b.data > 0 and all(n % b.data == 0 for n in terms.values()):
            whole, rest = divmod(offset, b.data)
            if rest == 0 or self.proves(a >= 0):
                quotient = symbolic.total({x: n // b.data for x, n in terms.items()}, whole)
                return quotient if op == "//" else symbolic.constant(rest)
        return symbolic.apply(op, a, b)

    def _is_nonnegative(self, value: Scalar) -> bool:
        claim = (value, len(self.guards.bounds))
        if claim not in self._proved:
            self._proved[claim] = False  # this stops a circular proof
            steps = iter(range(_MAX_STEPS))
            self._proved[claim] = self._refutes(linear(ZERO - value - 1), _MAX_DEPTH, steps)
        return self._proved[claim]

    def _refutes(self, claim: Linear, depth: int, steps: Iterator[int]) -> bool:
        """Shows that `claim >= 0` cannot hold, by Fourier-Motzkin elimination of its atoms."""
        terms, offset = claim
        if not terms:
            return offset < 0
        if depth == 0 or next(steps, None) is None:
            return False
        atom = max(terms, key=lambda x: x.rank)
        return any(
            all(self._refutes(_eliminate(atom, claim, linear(x)), depth - 1, steps) for x in cases)
            for cases in self._bounds_on(atom, is_upper=terms[atom] > 0)
        )

    def _bounds_on(self, atom: Scalar, is_upper: bool) -> Iterator[list[Scalar]]:
        """Lists of formulas that bound `atom`. In each list, at least one formula is >= 0."""
        sign = 1 if is_upper else -1
        match atom.op, atom.args:
            case "min" | "max", options if (atom.op == "min") == is_upper:
                yield from ([(x - atom) * sign] for x in options)
            case ("min" | "max", (*options,)) | ("select", (_, *options)):
                yield [(x - atom) * sign for x in options]
            case "//", (a, b) if b.op == "const" and b.data > 0:
                is_nonnegative = self.proves(a >= 0)
                yield [(a - atom * b) * sign + (0 if is_upper and is_nonnegative else b.data - 1)]
                yield from [[atom]] if is_nonnegative and not is_upper else ()
            case "//", (a, b) if self.proves(a >= 0) and self.proves(b > 0):
                yield [a - atom if is_upper else atom]
            case "%", (a, b) if self.proves(b > 0) and (is_upper or self.proves(a >= 0)):
                yield [b - 1 - atom if is_upper else atom]
            case "*", parts if not is_upper and all(self.proves(x >= 0) for x in parts):
                yield [atom - 1 if all(self.proves(x > 0) for x in parts) else atom]
            case "convert", (inner,) if inner.dtype is BOOL:
                yield [ONE - atom if is_upper else atom]
            case "symbol", _ if not is_upper and self.guards.answer(atom > 0) is False:
                self.guards.answer(atom >= 0)
        for bound in (*reversed(self._bounds), *self.guards.bounds):
            if atom is bound or atom in bound.args:
                if linear(bound)[0].get(atom, 0) * sign < 0:
                    yield [bound]


def upper_bound(value: Scalar) -> Scalar | None:
    """A formula, known at launch, that `value` cannot exceed. It depends on no facts."""
    if value.is_known_at_launch:
        return value
    if value.op not in ("min", "max", "select"):
        return None
    a, b = map(upper_bound, value.args[-2:])
    if a is None or b is None:
        return (a or b) if value.op == "min" else None
    return symbolic.apply("min" if value.op == "min" else "max", a, b)


def _implied(condition: Scalar) -> list[Scalar]:
    if condition.op == "==0":
        return [*_implied(condition.args[0] >= 0), *_implied(condition.args[0] <= 0)]
    if condition.op != ">=0":
        return []
    (value,) = condition.args
    bounds = [value]
    for atom, factor in linear(value)[0].items():
        if atom.op == ("min" if factor > 0 else "max"):
            for option in atom.args:
                bounds += _implied(value + (option - atom) * factor >= 0)
            break
    return bounds


def _eliminate(atom: Scalar, a: Linear, b: Linear) -> Linear:
    """What `a >= 0` and `b >= 0` imply without `atom`, which they hold with opposite signs."""
    scale_a, scale_b = abs(b[0][atom]), abs(a[0][atom])
    terms = {x: n * scale_a for x, n in a[0].items()}
    for x, n in b[0].items():
        terms[x] = terms.get(x, 0) + n * scale_b
    unit = math.gcd(*terms.values()) or 1
    offset = a[1] * scale_a + b[1] * scale_b
    return {x: n // unit for x, n in terms.items() if n}, offset // unit
