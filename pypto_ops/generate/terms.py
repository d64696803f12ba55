"""Expressions over the primitives, the rules that shorten them, and their listing as steps."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from pypto_ops._torch import unset_fake_temporarily
from pypto_ops.generate.primitives import PRIMITIVES
from pypto_ops.generate.spec import DTYPES, INTEGERS, Step


@dataclass(frozen=True, eq=False)
class Leaf:
    """The product, an input or a symbol."""

    name: str
    dtype: str  # the narrowest that is known to hold its values
    is_scalar: bool = False


class Symbol(Leaf):
    """A number that each call gives with its sizes."""


@dataclass(frozen=True, eq=False)
class Call:
    function: str
    operands: tuple[Term, ...]


# Truth values are 1.0 and 0.0. A constant's type says whether it is a real or an integer.
Term: TypeAlias = Leaf | Call | float | int


def call(function: str, *operands: Term) -> Term:
    return Call(function, operands)


def add(left: Term, right: Term) -> Term:
    left, right = _constant_last(left, right)
    if right == 1.0 and isinstance(left, Call) and left.function == "tanh":
        # Far fewer ops, and no cancellation where tanh is near -1.
        return mul(call("sigmoid", mul(left.operands[0], 2.0)), 2.0)
    return call("add", left, right)


def sub(left: Term, right: Term) -> Term:
    return add(call("neg", right), left) if isinstance(left, float) else call("sub", left, right)


def mul(left: Term, right: Term) -> Term:
    left, right = _constant_last(left, right)
    if isinstance(right, float) and (isinstance(left, float) or right == 1.0):
        return left * right if isinstance(left, float) else left
    return _as_gelu(left, right) or _as_gelu(right, left) or call("mul", left, right)


def div(left: Term, right: Term) -> Term:
    return call("recip", right) if left == 1.0 else call("div", left, right)


def extreme(function: str, left: Term, right: Term) -> Term:
    return call(function, *_constant_last(left, right))


def power(base: Term, exponent: int) -> Term:
    """By squaring. The exponent is positive."""
    if exponent == 1:
        return base
    root = power(base, exponent // 2)
    return mul(mul(root, root), base) if exponent % 2 else mul(root, root)


def where(condition: Term, if_true: Term, if_false: Term) -> Term:
    if isinstance(condition, Call) and condition.function.startswith("where_"):
        left, right, *choices = condition.operands
        if choices in ([1.0, 0.0], [0.0, 1.0]):
            ordered = (if_true, if_false) if choices[0] else (if_false, if_true)
            return call(condition.function, left, right, *ordered)
    if _is_scalar(if_true):  # only the last choice can be a scalar
        return call("where_eq", condition, 0.0, if_false, if_true)
    return call("where_ne", condition, 0.0, if_true, if_false)


def rounded(term: Term, dtype: str) -> Term:
    """The nearest real that `dtype` holds, or else the integer's low bits."""
    if dtype == "int64" or (dtype == "int32" and isinstance(term, Leaf) and term.dtype == dtype):
        return term
    if isinstance(term, int):
        return (term + 2**31) % 2**32 - 2**31
    if isinstance(term, float):
        with unset_fake_temporarily():
            return float(torch.tensor(term, dtype=torch.float64, device="cpu").to(DTYPES[dtype]))
    is_exact = isinstance(term, Leaf) and term.dtype in (dtype, "bool")
    if dtype == "fp32" or is_exact or unrounded(term, dtype) is not term:
        return term
    return call(f"round_{dtype}", term)


def unrounded(term: Term, dtype: str) -> Term:
    """Without a last rounding to `dtype`, which storing it does anyway."""
    if isinstance(term, Call) and term.function == f"round_{dtype}":
        return term.operands[0]
    return term


def is_integer(term: Term) -> bool:
    if isinstance(term, Call):
        return PRIMITIVES[term.function].gives_integers
    return term.dtype in INTEGERS if isinstance(term, Leaf) else isinstance(term, int)


def _is_scalar(term: Term) -> bool:
    return isinstance(term, float | int) or (isinstance(term, Leaf) and term.is_scalar)


def _constant_last(left: Term, right: Term) -> tuple[Term, Term]:
    is_swapped = isinstance(left, float) or (_is_scalar(left) and not _is_scalar(right))
    return (right, left) if is_swapped else (left, right)


def _unscaled(term: Term) -> tuple[Term, float]:
    """`term` as a value times a constant."""
    if isinstance(term, Call) and term.function in ("mul", "div"):
        value, factor = term.operands
        # Any other factor could overflow or vanish where it is moved to.
        if isinstance(factor, float) and 2**-16 <= abs(factor) <= 2**16:
            return value, factor if term.function == "mul" else 1 / factor
    return term, 1.0


def _as_gelu(linear: Term, gate: Term) -> Term | None:
    """(s * x) * (t * (erf(x / sqrt(2)) + 1)), which `gelu` computes in half the ops."""
    match _unscaled(gate):
        case Call("add", (Call("erf", (argument,)), 1.0)), gate_scale:
            x, slope = _unscaled(argument)
            value, scale = (x, 1.0) if linear is x else _unscaled(linear)
            if value is x and math.isclose(slope, math.sqrt(0.5), rel_tol=1e-7):
                return mul(call("gelu", x), 2 * scale * gate_scale)
    return None


class Listing:
    """Numbers terms as a spec's steps and constants. Equal ones are listed once."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: list[float | int | str] = []
        self.symbols: list[Symbol] = []  # for each constant that is not a number
        self._names: dict[Hashable, str] = {}

    def tile(self, term: Term) -> str:
        if _is_scalar(term):
            return self._step(Step("int_fill" if is_integer(term) else "fill", (self._name(term),)))
        if not isinstance(term, Call):
            return self._name(term)
        if term not in self._names:
            kinds = PRIMITIVES[term.function].operands
            operands = tuple(
                self._name(x) if _is_scalar(x) and kind in "cen" else self.tile(x)
                for x, kind in zip(term.operands, kinds, strict=True)
            )
            self._names[term] = self._step(Step(term.function, operands))
        return self._names[term]

    def _step(self, step: Step) -> str:
        if step not in self._names:
            self._names[step] = f"v{len(self.steps)}"
            self.steps.append(step)
        return self._names[step]

    def _name(self, term: Term) -> str:
        if isinstance(term, Leaf) and not isinstance(term, Symbol):
            return term.name
        assert not isinstance(term, Call)
        key = repr(term)  # tells -0.0 from 0.0 and from 0, and finds a NaN
        if key not in self._names:
            self._names[key] = f"c{len(self.constants)}"
            if isinstance(term, Symbol):
                self.symbols.append(term)
                self.constants.append("int" if is_integer(term) else "float")
            else:
                self.constants.append(term)
        return self._names[key]
