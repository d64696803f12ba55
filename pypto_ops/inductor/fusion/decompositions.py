"""Spells out reductions, losses and `_foreach` ops as the ops that kernels compute.

Unlike a table of decompositions, this leaves an op whole where kernels could not take its parts.
Each function has its op's arguments, and computes in fp32.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from pypto_ops._torch import DisableAutocast
from pypto_ops.generate.spec import DTYPE_NAMES, FLOAT_NAMES
from pypto_ops.inductor.fusion import reductions, rows
from pypto_ops.inductor.fusion.reductions import Axes, axes_of, count, finish, mean, reduce
from pypto_ops.inductor.graph.nodes import (
    DEVICES,
    Inserter,
    Unfusable,
    erase_unused,
    known_equal,
    memory_order,
    tensors_of,
    value_of,
)

aten = torch.ops.aten
_NO_REDUCTION, _MEAN = 0, 1  # of a loss


def _moments(x: Tensor, axes: list[int], correction: Any) -> tuple[Tensor, Tensor]:
    """The variance and the mean. Values are centered twice, so that equal ones give 0."""
    correction = 1 if correction is None else correction
    if not isinstance(correction, int | float) or correction != int(correction):
        raise Unfusable("its correction is not a whole number")
    if not guard_or_false(count(x, axes) > correction):
        raise Unfusable("it has no degrees of freedom")
    x = x.float()
    centered = x - (center := mean(x, axes))
    centered = centered - mean(centered, axes)
    variance = reduce("sum", centered * centered, axes) / (count(x, axes) - int(correction))
    return variance, center


def _spread(
    name: str, x: Tensor, dim: Axes = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """`var`, `std`, `var_mean` or `std_mean`"""
    variance, center = _moments(x, axes := axes_of(x, dim), correction)
    spread = finish(variance.sqrt() if "std" in name else variance, axes, keepdim, x.dtype)
    return (spread, finish(center, axes, keepdim, x.dtype)) if "mean" in name else spread


def _softmax(x: Tensor, dim: int, half_to_float: bool, is_log: bool = False) -> Tensor:
    axes, wide = axes_of(x, dim), x.float()
    shifted = wide - reduce("amax", wide, axes)
    total = reduce("sum", powers := shifted.exp(), axes)
    result = shifted - total.log() if is_log else powers / total
    return result if half_to_float else result.to(x.dtype)


def _softmax_backward(grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad = grad.float()
    return ((grad - reduce("sum", grad * out, axes_of(out, dim))) * out).to(input_dtype)


def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    total = reduce("sum", grad := grad.float(), axes_of(out, dim))
    return (grad - out.float().exp() * total).to(input_dtype)


def _logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    axes, wide = axes_of(x, dim), x.float()
    top = reduce("amax", wide, axes)
    top = top.masked_fill(top.abs() == math.inf, 0)
    return finish(reduce("sum", (wide - top).exp(), axes).log() + top, axes, keepdim, x.dtype)


def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    axes, wide = axes_of(x, dim), x.float()
    if not isinstance(ord, int | float) or ord not in (1, 2, math.inf, -math.inf):
        raise Unfusable("kernels have the norms of order 1, 2 and infinity")
    if ord == 2 and not statically_known_true(count(x, axes) == 1):
        norm = reduce("sum", wide * wide, axes).sqrt()
    else:
        norm = reduce({math.inf: "amax", -math.inf: "amin"}.get(ord, "sum"), wide.abs(), axes)
    return finish(norm, axes, keepdim, dtype or x.dtype)


def _values_only(name: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor]:
    return (reductions.extreme(name, x, dim, keepdim),)


# Losses


def _reduced(losses: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    if reduction == _NO_REDUCTION or losses.dim() == 0:
        return losses.to(dtype)
    axes = axes_of(losses, None)
    total = mean(losses, axes) if reduction == _MEAN else reduce("sum", losses, axes)
    return finish(total, axes, False, dtype)


def _gradient(slopes: Tensor, grad: Tensor, x: Tensor, reduction: int) -> Tensor:
    return ((slopes / x.numel() if reduction == _MEAN else slopes) * grad).to(x.dtype)


def _check_positive(number: Any, name: str) -> None:
    """Eager refuses any other, or takes it for a special case."""
    if not guard_or_false(number > 0):
        raise Unfusable(f"its {name} is not positive")


def _mse(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    error = x.float() - target
    return _reduced(error * error, reduction, x.dtype)


def _mse_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _gradient((x.float() - target) * 2, grad, x, reduction)


def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    _check_positive(beta, "beta")
    size = (x.float() - target).abs()
    losses = torch.where(size < beta, size * size * 0.5 / beta, size - 0.5 * beta)
    return _reduced(losses, reduction, x.dtype)


def _smooth_l1_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    _check_positive(beta, "beta")
    return _gradient(((x.float() - target) / beta).clamp(-1, 1), grad, x, reduction)


def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    _check_positive(delta, "delta")
    size = (x.float() - target).abs()
    losses = torch.where(size < delta, size * size * 0.5, (size - 0.5 * delta) * delta)
    return _reduced(losses, reduction, x.dtype)


def _huber_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    return _gradient((x.float() - target).clamp(-delta, delta), grad, x, reduction)


def _bce_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    wide = x.float()
    log_sigmoid = wide.clamp(max=0) - (-wide.abs()).exp().log1p()
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * ((pos_weight.float() - 1) * target + 1)
    losses = (1 - target.float()) * wide - log_sigmoid
    return _reduced(losses if weight is None else losses * weight, reduction, target.dtype)


_SPREADS = ("var", "std", "var_mean", "std_mean")
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], reductions.sum_),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], reductions.mean_),
    **{
        op: functools.partial(function, name)
        for name, whole, test in (("amax", aten.max, aten.any), ("amin", aten.min, aten.all))
        for op, function in (
            (getattr(aten, name).default, reductions.extreme),
            (whole.default, reductions.extreme),
            (whole.dim, _values_only),
            *((op, reductions.truth) for op in (test.default, test.dim, test.dims)),
        )
    },
    **{getattr(aten, name).correction: functools.partial(_spread, name) for name in _SPREADS},
    aten._softmax.default: _softmax,
    aten._log_softmax.default: functools.partial(_softmax, is_log=True),
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.logsumexp.default: _logsumexp,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.mse_loss.default: _mse,
    aten.mse_loss_backward.default: _mse_backward,
    aten.smooth_l1_loss.default: _smooth_l1,
    aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
    aten.huber_loss.default: _huber,
    aten.huber_loss_backward.default: _huber_backward,
    aten.binary_cross_entropy_with_logits.default: _bce_with_logits,
}

# What each `_foreach` op does to one tensor of its lists.
_SAME_NAME = (
    "add sub mul div neg abs sign reciprocal sqrt rsqrt exp log pow lerp clamp_min clamp_max"
)
_FOR_EACH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "zero": torch.zeros_like,
    "norm": lambda x, ord=2, dtype=None: _vector_norm(x, ord, dtype=dtype),
}


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    if function in (_FOR_EACH["addcmul"], _FOR_EACH["addcdiv"]) and torch.is_tensor(args[-1]):
        raise Unfusable("its factors are in a tensor")
    length = len(next(x for x in args if isinstance(x, list)))
    items = ([x[at] if isinstance(x, list) else x for x in args] for at in range(length))
    return [function(*item, **kwargs) for item in items]


def decompose(graph: Graph, reasons: dict[Node, str]) -> None:
    """`reasons` is told why an op stays whole."""
    for node in list(graph.nodes):
        try:
            if function := _function_for(node):
                _replace(node, function)
        except Unfusable as reason:
            reasons[node] = str(reason)


def _function_for(node: Node) -> Callable[..., Any] | None:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    if name.startswith("_foreach_") and (each := _FOR_EACH.get(name.removeprefix("_foreach_"))):
        return functools.partial(_for_each, each)
    if node.target in rows.REDUCTIONS and value_of(node).is_floating_point():
        with contextlib.suppress(Unfusable):
            rows.check_reduction(node)
            return None  # a kernel takes it as it is
    return _FUNCTIONS.get(node.target)


def _replace(node: Node, function: Callable[..., Any]) -> None:
    sources = node.all_input_nodes
    tensors = [x for source in sources for x in tensors_of(source)]
    if unknown := [x.dtype for x in tensors_of(node) if x.dtype not in DTYPE_NAMES]:
        raise Unfusable(f"kernels give no {unknown[0]}")
    for x in tensors:
        if x.dtype not in (*FLOAT_NAMES, torch.bool) and (x.dim() or x is tensors[0]):
            raise Unfusable(f"kernels do not take it in {x.dtype}")
        if x.layout is not torch.strided or x.device.type not in DEVICES:
            raise Unfusable(f"kernels take no {x.layout} tensors on {x.device}")
        if statically_known_true(x.numel() == 0):
            raise Unfusable("it has no elements")

    def call(*values: Any) -> Any:
        given = dict(zip(sources, values, strict=True))
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        result = function(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(result)

    with tensors[0].fake_mode, DisableAutocast():  # type: ignore[attr-defined]
        traced = make_fx(call)(*map(value_of, sources)).graph
    traced.eliminate_dead_code()
    results = _pair_results(node, traced)

    insert = Inserter(node)
    new: dict[Node, Any] = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    for step in traced.nodes:
        if step.op == "call_function":
            args: Any
            args, kwargs = map_arg((step.args, step.kwargs), new.__getitem__)
            new[step] = insert(step.target, *args, **kwargs)
    for old, result in results.items():
        old.replace_all_uses_with(new[result])
    erase_unused([node, *results, *(x for x in new.values() if x not in sources)])


def _pair_results(node: Node, traced: Graph) -> dict[Node, Node]:
    """Each result of the node that is used, with the traced one that must look just like it."""
    made: Any = traced.output_node().args[0]
    if isinstance(value_of(node), Tensor):
        pairs = {node: made[0]}
    elif any(x.target is not operator.getitem for x in node.users):
        raise Unfusable("its results are used as a list")
    else:
        indices: dict[Node, Any] = {x: x.args[1] for x in node.users}
        if any(x.users and at >= len(made) for x, at in indices.items()):
            raise Unfusable("kernels give no indices")
        pairs = {x: made[min(at, len(made) - 1)] for x, at in indices.items()}
    for old, new in pairs.items():
        a, b = value_of(old), value_of(new)
        is_alike = a.dtype == b.dtype and known_equal(a.shape, b.shape)
        if old.users and not (is_alike and memory_order(a) == memory_order(b)):
            raise Unfusable("a kernel's result would have another dtype or layout")
    return pairs
