"""The meaning of ATen's pointwise ops and reductions, as terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pypto_ops.generate import terms
from pypto_ops.generate.primitives import COLUMN, COMPARISONS
from pypto_ops.generate.spec import DTYPE_NAMES, FLOAT_NAMES, INTEGER_NAMES, INTEGERS
from pypto_ops.generate.terms import Term, call
from pypto_ops.inductor.fusion import factories, integers, trigonometry
from pypto_ops.inductor.fusion.factories import constant_of
from pypto_ops.inductor.graph.nodes import Unfusable, argument, is_one, value_of

aten = torch.ops.aten
CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
_MAX_EXPONENT = 8
_REFUSE_OVERFLOW = (aten.clamp, aten.clamp_min, aten.clamp_max, aten.masked_fill)

# Composite ops that must be decomposed before they can be fused. Inductor does so itself.
_WITH_BACKWARD = "gelu silu threshold leaky_relu elu hardtanh hardswish hardsigmoid softplus mish"
COMPOSITES = [
    *(getattr(aten, name + part) for name in _WITH_BACKWARD.split() for part in ("", "_backward")),
    *(aten.celu, aten.sigmoid_backward, aten.tanh_backward, aten.native_dropout_backward),
]


def _power(base: Term, exponent: Term) -> Term:
    if isinstance(base, float) and 0 < base < math.inf and not isinstance(exponent, float):
        return _exponential(base, exponent)
    roots: dict[Term, str] = {0.5: "sqrt", -0.5: "rsqrt"}
    if exponent in roots:
        return call(roots[exponent], base)
    if not (isinstance(exponent, float) and abs(exponent) in range(1, _MAX_EXPONENT + 1)):
        raise Unfusable(f"kernels have square roots, and whole powers up to {_MAX_EXPONENT}")
    result = terms.power(base, int(abs(exponent)))
    return result if exponent > 0 else call("recip", result)


def _exponential(base: float, x: Term) -> Term:
    """exp(x * log(base)). Since `exp` magnifies its error, that product is found in two parts."""
    if terms.rounded(base, "fp32") == base:
        raise Unfusable(f"some powers of {base} are exact in eager, and a kernel's would not be")
    if not 2**-30 < abs(slope := math.log(base)) < 80:
        raise Unfusable("its base is too near 1, or too far from it")
    x = _clamp(x, -200 / abs(slope), 200 / abs(slope))
    # Each has few enough bits that their product is exact.
    head, slope_head = terms.rounded(x, "bf16"), cast(float, terms.rounded(slope, "bf16"))
    high = terms.mul(head, slope_head)
    low = terms.add(terms.mul(head, slope - slope_head), terms.mul(terms.sub(x, head), slope))
    total = terms.add(high, low)
    lost = terms.add(terms.sub(high, total), low)
    return terms.mul(call("exp", total), terms.add(lost, 1.0))


def _xlogy(x: Term, y: Term) -> Term:
    product = call("where_ne", x, 0.0, terms.mul(x, call("log", y)), 0.0)
    return call("where_eq", y, y, product, math.nan)


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else terms.extreme("maximum", x, min)
    return x if max is None else terms.extreme("minimum", x, max)


def _divide(x: Term, y: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is not None:
        raise Unfusable("kernels have no rounded division")
    return terms.div(x, y)


def _lerp(start: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, as eager does, so that a weight of 1 gives `end` exactly."""
    span = terms.sub(end, start)
    near = terms.add(start, terms.mul(span, weight))
    if isinstance(weight, float):
        return near if abs(weight) < 0.5 else terms.add(end, terms.mul(span, weight - 1))
    far = terms.add(end, terms.mul(span, terms.sub(weight, 1.0)))
    return call("where_lt", call("abs", weight), 0.5, near, far)


def _truth(x: Term) -> Term:
    if isinstance(x, float):
        return float(x != 0)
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
    **dict.fromkeys(
        [aten.sign, aten.sgn],
        lambda x: call("where_gt", x, 0.0, 1.0, call("where_lt", x, 0.0, -1.0, 0.0)),
    ),
    aten.xlogy: _xlogy,
    aten.sin: trigonometry.sine,
    aten.cos: functools.partial(trigonometry.sine, quarters=1),
    aten.maximum: functools.partial(terms.extreme, "maximum"),
    aten.minimum: functools.partial(terms.extreme, "minimum"),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, max: _clamp(x, max=max),
    aten.where: terms.where,
    aten.masked_fill: lambda x, mask, value: terms.where(mask, value, x),
    aten.addcmul: lambda x, y, z, value=1.0: terms.add(x, terms.mul(terms.mul(y, value), z)),
    aten.addcdiv: lambda x, y, z, value=1.0: terms.add(x, terms.div(terms.mul(y, value), z)),
    aten.lerp: _lerp,
    aten.clone: lambda x, memory_format=None: x,
}
_COMPARISONS = {getattr(aten, name): functools.partial(_compare, name) for name in COMPARISONS}
_LOGIC: dict[Any, Callable[..., Term]] = {
    aten.isnan: lambda x: _compare("ne", x, x),
    **dict.fromkeys([aten.logical_not, aten.bitwise_not], lambda x: terms.where(x, 0.0, 1.0)),
    **dict.fromkeys(
        [aten.logical_and, aten.bitwise_and], lambda x, y: terms.where(x, _truth(y), 0.0)
    ),
    **dict.fromkeys(
        [aten.logical_or, aten.bitwise_or], lambda x, y: terms.where(x, 1.0, _truth(y))
    ),
    **dict.fromkeys(
        [aten.logical_xor, aten.bitwise_xor], lambda x, y: _compare("ne", _truth(x), _truth(y))
    ),
    aten.mul: lambda x, y: terms.where(x, _truth(y), 0.0),
    **{packet: _ARITHMETIC[packet] for packet in (aten.where, aten.clone)},
    aten.masked_fill: lambda x, mask, value: terms.where(mask, _truth(value), x),
}
_REDUCTIONS: dict[Any, Callable[[Term], Term]] = {
    aten.sum: functools.partial(call, "row_sum"),
    aten.mean: functools.partial(call, "row_mean"),
    aten.amax: functools.partial(call, "row_max"),
    aten.amin: lambda x: call("neg", call("row_max", call("neg", x))),
}


def is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ()) or _is_fma(node)
    return (is_tagged or node.target in CASTS) and isinstance(value_of(node), torch.Tensor)


def _is_fma(node: Node) -> bool:
    """Dynamo spells `addcmul_` so. The op exists only once Inductor's module is imported."""
    return str(node.target) == "prims.fma.default"


def as_term(arg: Any, term_of: Callable[[Node], Term], dtype: torch.dtype = torch.float32) -> Any:
    """An op's argument as an integer of `dtype`, or else as a real.

    One that is neither a number nor a tensor is returned as is.
    """
    if isinstance(arg, Node):
        constant = constant_of(arg)
        term = term_of(arg) if constant is None else constant
    elif isinstance(arg, complex):
        raise Unfusable(f"the scalar {arg} is not a real number")
    elif not isinstance(arg, int | float):
        return arg
    elif dtype not in INTEGER_NAMES:
        return float(arg)
    elif not factories.fits(arg, dtype) or arg != int(arg):
        raise Unfusable(f"{dtype} does not hold the scalar {arg}")
    else:
        return int(arg)
    if dtype not in INTEGER_NAMES:
        return _as_real(term)
    is_exact = getattr(value_of(arg), "dtype", None) in (dtype, torch.bool)
    if not terms.is_integer(term):
        # As in a comparison, one bit of rounding can change the result by a whole step.
        source = FLOAT_NAMES.get(getattr(value_of(arg), "dtype", torch.float32), "fp32")
        term = call("to_int", terms.rounded(term, source))
    return term if is_exact else terms.rounded(term, INTEGER_NAMES[dtype])


def _as_real(term: Term) -> Term:
    if isinstance(term, int):
        return float(term)
    return call("to_real", term) if terms.is_integer(term) else term


def lower(node: Node, term_of: Callable[[Node], Term]) -> Term:
    """The term for a pointwise node, a factory or a row reduction, of a dtype in `DTYPE_NAMES`."""
    result = value_of(node).dtype
    dtype = DTYPE_NAMES[result]
    if node.target in factories.FACTORIES:
        return _factory(node, term_of)
    if node.target in CASTS:
        return _cast(argument(node, 0, "self"), term_of, result)
    if _is_fma(node) and result.is_floating_point:
        x, y, addend = (as_term(arg, term_of) for arg in node.args)
        return terms.add(terms.mul(x, y), addend)
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _REDUCTIONS and result.is_floating_point:
        source = as_term(node.args[0], term_of)
        is_cast = node.kwargs.get("dtype") not in (None, value_of(node.args[0]).dtype)
        return _REDUCTIONS[packet](terms.rounded(source, dtype) if is_cast else source)
    if packet in _COMPARISONS:
        # Eager compares in the operands' dtype, and one bit of rounding can flip the result.
        common = _common_dtype(node)
        args = [as_term(arg, term_of, common) for arg in node.args]
        if common in INTEGER_NAMES:
            return integers.COMPARISONS[packet](*args)
        name = "fp32" if common is torch.bool else DTYPE_NAMES[common]
        return _COMPARISONS[packet](*(terms.rounded(arg, name) for arg in args))
    table = integers.ARITHMETIC if dtype in INTEGERS else _LOGIC if dtype == "bool" else _ARITHMETIC
    if packet not in table:
        raise Unfusable(f"kernels have no {packet} that gives {dtype}")
    if packet in _REFUSE_OVERFLOW:
        _check_range(node)
    args = [
        as_term(arg, term_of, torch.bool if at == integers.CONDITIONS.get(packet) else result)
        for at, arg in enumerate(node.args)
    ]
    term = table[packet](*args, **{k: as_term(x, term_of, result) for k, x in node.kwargs.items()})
    return terms.rounded(term, dtype) if dtype in INTEGERS else term


def _check_range(node: Node) -> None:
    """Eager refuses to fill or clamp with a number that the result's dtype does not hold."""
    if (dtype := value_of(node).dtype) not in (torch.int32, torch.float16):
        return
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    is_factory = node.target in factories.FACTORIES
    for arg in [factories.literal_of(node)] if is_factory else node.all_input_nodes:
        if isinstance(x := value_of(arg), torch.SymInt):
            if not (guard_or_false(x >= int(limits.min)) and guard_or_false(x <= int(limits.max))):
                raise Unfusable(f"{dtype} may not hold the scalar {arg}")


def _common_dtype(node: Node) -> torch.dtype:
    examples = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    common = torch.result_type(*(examples.get(type(x), x) for x in map(value_of, node.args)))
    if common not in DTYPE_NAMES:
        raise Unfusable(f"it compares in {common}")
    return common


def _cast(arg: Any, term_of: Callable[[Node], Term], dtype: torch.dtype) -> Term:
    term = as_term(arg, term_of, dtype)
    return _truth(term) if dtype is torch.bool else terms.rounded(term, DTYPE_NAMES[dtype])


def _factory(node: Node, term_of: Callable[[Node], Term]) -> Term:
    dtype = value_of(node).dtype
    if (constant := constant_of(node)) is not None:
        return constant
    if node.target in factories.ARANGES:
        start, step = (as_term(x, term_of, torch.int64) for x in factories.start_and_step(node))
        term = start if is_one(value_of(node).size(0)) else integers.add(start, call(COLUMN), step)
        return terms.rounded(term, DTYPE_NAMES[dtype]) if dtype in INTEGER_NAMES else _as_real(term)
    if not isinstance(value_of(literal := factories.literal_of(node)), torch.SymInt):
        raise Unfusable(f"kernels cannot fill a tensor of {dtype} with {literal}")
    _check_range(node)
    return _cast(literal, term_of, dtype)
