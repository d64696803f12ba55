"""The meaning of ATen's pointwise ops on integers, as terms in 64 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pypto_ops.generate import terms
from pypto_ops.generate.terms import Term, call
from pypto_ops.inductor.graph.nodes import Unfusable

aten = torch.ops.aten
_MAX_EXPONENT = 8


def add(x: Term, y: Term, alpha: Term = 1) -> Term:
    y = mul(y, alpha)
    return x if y == 0 else y if x == 0 else call("int_add", x, y)


def mul(x: Term, y: Term) -> Term:
    if isinstance(x, int) and isinstance(y, int):
        return (x * y + 2**63) % 2**64 - 2**63
    return x if y == 1 else call("int_mul", x, y)


def _less(x: Term, y: Term) -> Term:
    return call("int_lt", x, y)


def _not(truth: Term) -> Term:
    return terms.where(truth, 0.0, 1.0)


def _where(condition: Term, x: Term, y: Term) -> Term:
    return call("int_where", condition, x, y)


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else _where(_less(x, min), min, x)
    return x if max is None else _where(_less(max, x), max, x)


def _power(base: Term, exponent: Term) -> Term:
    if not (isinstance(exponent, int) and 1 <= exponent <= _MAX_EXPONENT):
        raise Unfusable(f"kernels have powers of integers from 1 to {_MAX_EXPONENT}")
    return functools.reduce(mul, [base] * exponent)


# Each function takes its op's arguments, under the same names. A bool is a real, 1.0 or 0.0.
ARITHMETIC: dict[Any, Callable[..., Term]] = {
    aten.add: add,
    aten.sub: lambda x, y, alpha=1: add(x, y, mul(alpha, -1)),
    aten.rsub: lambda x, y, alpha=1: add(y, x, mul(alpha, -1)),
    aten.mul: mul,
    aten.neg: lambda x: mul(x, -1),
    aten.abs: lambda x: _where(_less(x, 0), mul(x, -1), x),
    aten.pow: _power,
    **dict.fromkeys([aten.maximum, aten.clamp, aten.clamp_min], _clamp),
    **dict.fromkeys([aten.minimum, aten.clamp_max], lambda x, max: _clamp(x, max=max)),
    aten.relu: lambda x: _clamp(x, 0),
    aten.where: _where,
    aten.masked_fill: lambda x, mask, value: _where(mask, value, x),
    aten.bitwise_and: functools.partial(call, "int_and"),
    aten.bitwise_xor: functools.partial(call, "int_xor"),
    aten.bitwise_or: lambda x, y: add(call("int_xor", x, y), call("int_and", x, y)),
    aten.bitwise_not: lambda x: call("int_xor", x, -1),
    aten.clone: lambda x, memory_format=None: x,
}
COMPARISONS: dict[Any, Callable[..., Term]] = {
    aten.eq: functools.partial(call, "int_eq"),
    aten.ne: lambda x, y: _not(call("int_eq", x, y)),
    aten.lt: _less,
    aten.gt: lambda x, y: _less(y, x),
    aten.le: lambda x, y: _not(_less(y, x)),
    aten.ge: lambda x, y: _not(_less(x, y)),
}
# The position of the argument that is a condition, and so stays a real.
CONDITIONS: dict[Any, int] = {aten.where: 0, aten.masked_fill: 1}
