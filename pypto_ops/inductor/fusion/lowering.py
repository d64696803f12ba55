"""The meaning of ATen's pointwise ops and reductions, as terms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from pypto_ops.generate import terms
from pypto_ops.generate.primitives import COMPARISONS
from pypto_ops.generate.spec import DTYPE_NAMES
from pypto_ops.generate.terms import Term, call
from pypto_ops.inductor.graph.nodes import Unfusable, argument, value_of

aten = torch.ops.aten
CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
_LITERAL_POSITIONS: dict[Any, int] = {aten.full.default: 1, aten.scalar_tensor.default: 0}
_MAX_EXPONENT = 8

# Composite ops that must be decomposed before they can be fused. Inductor does so itself.
_WITH_BACKWARD = "gelu silu threshold leaky_relu elu hardtanh hardswish hardsigmoid softplus mish"
COMPOSITES = [
    *(getattr(aten, name + part) for name in _WITH_BACKWARD.split() for part in ("", "_backward")),
    *(aten.celu, aten.sigmoid_backward, aten.tanh_backward, aten.native_dropout_backward),
]


def _power(base: Term, exponent: Term) -> Term:
    roots: dict[Term, str] = {0.5: "sqrt", -0.5: "rsqrt"}
    if exponent in roots:
        return call(roots[exponent], base)
    if not (isinstance(exponent, float) and abs(exponent) in range(1, _MAX_EXPONENT + 1)):
        raise Unfusable(f"kernels have square roots, and whole powers up to {_MAX_EXPONENT}")
    result = terms.power(base, int(abs(exponent)))
    return result if exponent > 0 else call("recip", result)


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else terms.extreme("maximum", x, min)
    return x if max is None else terms.extreme("minimum", x, max)


def _divide(x: Term, y: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is not None:
        raise Unfusable("kernels have no rounded division")
    return terms.div(x, y)


def _truth(x: Term) -> Term:
    return terms.where(x, 1.0, 0.0)


def _compare(name: str, x: Term, y: Term) -> Term:
    return call(f"where_{name}", x, y, 1.0, 0.0)


_SAME_NAME = "neg abs relu exp log sqrt rsqrt sigmoid tanh erf log1p"
# Each function takes its op's arguments, under the same names.
_ARITHMETIC: dict[Any, Callable[..., Term]] = {
    **{getattr(aten, name): functools.partial(call, name) for name in _SAME_NAME.split()},
    aten.add: lambda x, y, alpha=1.0: terms.add(x, terms.mul(y, alpha)),
    aten.sub: lambda x, y, alpha=1.0: terms.sub(x, terms.mul(y, alpha)),
    aten.rsub: lambda x, y, alpha=1.0: terms.sub(y, terms.mul(x, alpha)),
    aten.mul: terms.mul,
    aten.div: _divide,
    aten.reciprocal: functools.partial(call, "recip"),
    aten.pow: _power,
    aten.expm1: lambda x: terms.mul(
        call("tanh", terms.mul(x, 0.5)), terms.add(call("exp", x), 1.0)
    ),
    aten.sign: lambda x: call("where_gt", x, 0.0, 1.0, call("where_lt", x, 0.0, -1.0, 0.0)),
    aten.maximum: functools.partial(terms.extreme, "maximum"),
    aten.minimum: functools.partial(terms.extreme, "minimum"),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, max: _clamp(x, max=max),
    aten.where: terms.where,
    aten.masked_fill: lambda x, mask, value: terms.where(mask, value, x),
    aten.addcmul: lambda x, y, z, value=1.0: terms.add(x, terms.mul(terms.mul(y, value), z)),
    aten.addcdiv: lambda x, y, z, value=1.0: terms.add(x, terms.div(terms.mul(y, value), z)),
    aten.clone: lambda x, memory_format=None: x,
}
_COMPARISONS = {getattr(aten, name): functools.partial(_compare, name) for name in COMPARISONS}
_LOGIC: dict[Any, Callable[..., Term]] = {
    **_COMPARISONS,
    aten.isnan: lambda x: _compare("ne", x, x),
    **dict.fromkeys([aten.logical_not, aten.bitwise_not], lambda x: terms.where(x, 0.0, 1.0)),
    **dict.fromkeys(
        [aten.logical_and, aten.bitwise_and], lambda x, y: terms.where(x, _truth(y), 0.0)
    ),
    **dict.fromkeys(
        [aten.logical_or, aten.bitwise_or], lambda x, y: terms.where(x, 1.0, _truth(y))
    ),
}
_REDUCTIONS: dict[Any, Callable[[Term], Term]] = {
    aten.sum: functools.partial(call, "row_sum"),
    aten.mean: functools.partial(call, "row_mean"),
    aten.amax: functools.partial(call, "row_max"),
    aten.amin: lambda x: call("neg", call("row_max", call("neg", x))),
}


def is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_tagged or node.target in CASTS) and isinstance(value_of(node), torch.Tensor)


def constant_of(node: Node) -> float | None:
    """The value of a tensor that has no axes and is made from a literal."""
    position = _LITERAL_POSITIONS.get(node.target)
    if position is None or value_of(node).dim() > 0:
        return None
    literal, dtype = node.args[position], DTYPE_NAMES.get(value_of(node).dtype)
    if not isinstance(literal, int | float) or dtype is None:
        return None
    constant = terms.rounded(float(literal), dtype)
    assert isinstance(constant, float)
    return constant


def as_term(arg: Any, term_of: Callable[[Node], Term]) -> Any:
    """An op's argument as a term. One that is neither a number nor a tensor is returned as is."""
    if isinstance(value_of(arg), torch.Tensor):
        constant = constant_of(arg)
        return term_of(arg) if constant is None else constant
    if isinstance(arg, Node | complex):
        raise Unfusable(f"the scalar {arg} is not a real number known at compile time")
    return float(arg) if isinstance(arg, int | float) else arg


def lower(node: Node, term_of: Callable[[Node], Term]) -> Term:
    """The term for a pointwise node or a row reduction, whose dtype is in `DTYPE_NAMES`."""
    dtype = DTYPE_NAMES[value_of(node).dtype]
    if node.target in CASTS:
        source = as_term(argument(node, 0, "self"), term_of)
        return _truth(source) if dtype == "bool" else terms.rounded(source, dtype)
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _REDUCTIONS and dtype != "bool":
        source = as_term(node.args[0], term_of)
        is_cast = node.kwargs.get("dtype") not in (None, value_of(node.args[0]).dtype)
        return _REDUCTIONS[packet](terms.rounded(source, dtype) if is_cast else source)
    function = (_LOGIC if dtype == "bool" else _ARITHMETIC).get(packet)
    if function is None:
        raise Unfusable(f"kernels have no {packet} that gives {dtype}")
    args = [as_term(arg, term_of) for arg in node.args]
    if packet in _COMPARISONS:
        # Eager compares in the operands' dtype, and one bit of rounding can flip the result.
        common = DTYPE_NAMES.get(torch.result_type(*map(value_of, node.args)), "fp32")
        args = [terms.rounded(arg, "fp32" if common == "bool" else common) for arg in args]
    return function(*args, **{name: as_term(x, term_of) for name, x in node.kwargs.items()})
