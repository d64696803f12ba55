"""`torch.ops.pypto.linear`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.products.linear import linear as kernel
from pypto_ops.ops.activation import activation_code
from pypto_ops.ops.add import add_outputs, plan_add
from pypto_ops.ops.matmul import plan_matmul
from pypto_ops.planning.gemm import gemm_parts, plan_split_k
from pypto_ops.registry import autocast, batching, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import as_matrix, needed, sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import BOTH, DEEP, FLOATS, WIDTHS, Layer, Operand
from pypto_ops.registry.sharding import Sharding, axis_labels, broadcast_labels
from pypto_ops.runtime.plan import Plan

# The length of the epilogue, with the cast that ends it.
_VECTOR_OPS = {"none": 1, "relu": 2, "gelu": 24, "gelu_tanh": 9, "silu": 5}
_REFERENCE_ACTIVATIONS: dict[str, Any] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _product_shape(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> torch.Size:
    activation_code(activation)
    checks.require_one_float_dtype("linear", x=x, weight=weight, bias=bias)
    if x.dim() == 0 or weight.dim() != 2 or x.size(-1) != weight.size(1):
        raise LaunchError(
            "pypto.linear needs x as [..., K] and weight as [N, K], "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    shape = torch.Size((*x.shape[:-1], weight.size(0)))
    if bias is not None and not checks.expands_to(bias, shape):
        raise LaunchError(f"pypto.linear cannot broadcast bias {list(bias.shape)} to {list(shape)}")
    return shape


def _is_fusible(residual: Tensor, x: Tensor, shape: torch.Size) -> bool:
    """Otherwise the residual changes the result's shape or dtype, and `add` sees to that."""
    return residual.dtype is x.dtype and checks.expands_to(residual, shape)


def _outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    out = x.new_empty(_product_shape(x, weight, bias, activation))
    if residual is None or _is_fusible(residual, x, out.shape):
        return out
    return add_outputs(out, residual, 1)


def _plan(
    plan: Plan,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
) -> None:
    shape = Size((*x.shape[:-1], weight.size(0)))
    if residual is not None and not _is_fusible(residual, x, shape):
        _plan(plan, term := plan.empty(shape, x.dtype), x, weight, bias, activation, None)
        plan_add(plan, out, term, residual, 1)
        return
    if bias is None and residual is None and activation == "none":
        plan_matmul(plan, out, x, weight.t())
        return

    if x.dim() == 1:
        out, x = out[None], x[None]
    key = {
        "HasBias": bias is not None,
        "HasResidual": residual is not None,
        "Activation": activation_code(activation),
    }
    # The kernel does not touch an absent input, so any tensor can take its place.
    extras = [out if extra is None else extra for extra in (bias, residual)]
    if plan_split_k(plan, out, x, weight.t(), key, extras):
        return
    vector_ops = _VECTOR_OPS[activation] + 2 * sum(x is not None for x in (bias, residual))
    for part in gemm_parts(plan, x, weight.t(), extras, [out], vector_ops=vector_ops):
        plan.launch(
            kernel, part.block_dim, part.key | key, *part.inputs, *part.outputs, part.tiling
        )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.activation, residual = inputs
    ctx.residual_shape = None if residual is None else residual.shape
    ctx.save_for_backward(x, weight, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ops = torch.ops.pypto
    x, weight, bias = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, _, needs_residual = needed(ctx, 5)
    grad_residual = sum_to_shape(grad, ctx.residual_shape) if needs_residual else None
    if not (needs_x or needs_weight or needs_bias):
        return None, None, None, None, grad_residual

    grad = sum_to_shape(grad, (*x.shape[:-1], weight.size(0))).to(x.dtype)
    if ctx.activation != "none":
        # The activation's input is computed again, so that the forward pass need not store it.
        grad = ops._activation_backward(grad, ops.linear(x, weight, bias), ctx.activation)
    grad_x = ops.matmul(grad, weight) if needs_x else None
    grad_weight = ops.matmul(as_matrix(grad).t(), as_matrix(x)) if needs_weight else None
    grad_bias = sum_to_shape(grad, bias.shape) if needs_bias else None
    return grad_x, grad_weight, grad_bias, None, grad_residual


def _sharding(
    x: Size, weight: Size, bias: Size | None, activation: str, residual: Size | None
) -> Sharding:
    shape = Size((*x[:-1], weight[0]))
    *batch, n = broadcast_labels(shape, residual) or []
    k = "k" if activation == "none" else None
    inputs = [
        [*batch, k],
        [n, k],
        *(broadcast_labels(y, shape, residual) for y in (bias, residual)),
    ]
    return Sharding(inputs, [axis_labels(max(len(x), len(residual or ())))], addends=(2, 3))


def _reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    if bias is None or bias.shape == weight.shape[:1]:
        out = F.linear(x, weight, bias)
    else:
        out = F.linear(x, weight) + bias
    out = _REFERENCE_ACTIVATIONS[activation](out)
    return out if residual is None else out + residual


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, activation in product(FLOATS, _REFERENCE_ACTIVATIONS):
        biases, residuals = ((None, Operand(shape, dtype)) for shape in ((70,), (45, 70)))
        for x, w, bias, residual in product(BOTH, BOTH, biases, residuals):
            operands = Operand((45, 50), dtype, x), Operand((70, 50), dtype, w)
            yield *operands, bias, activation, residual
        vectors = None, Operand((30,), dtype)
        for x, w, bias, residual in product(BOTH, BOTH, vectors, vectors):
            operands = Operand((5, DEEP), dtype, x), Operand((30, DEEP), dtype, w)
            yield *operands, bias, activation, residual
        for width in WIDTHS:
            yield Operand((5, 20), dtype), Operand((width, 20), dtype), None, activation


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    x, weight, bias = layer.rows, layer.weight, layer.vector
    return {
        "linear, GELU and residual": (x, weight, bias, "gelu", x),
        "linear, SiLU and residual": (x, weight, bias, "silu", x),
        "linear with a bias": (x, weight, bias),
        "linear": (x, weight),
    }


def _npu_peers(
    npu: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Any
) -> dict[str, Any]:
    if bias is None or activation != "none" or residual is not None:
        return {}
    return {
        "F.linear": lambda: F.linear(x, weight, bias),
        "addmm": lambda: torch.addmm(bias, x, weight.T),
    }


define(
    Op(
        'linear(Tensor x, Tensor weight, Tensor? bias=None, str activation="none", '
        "Tensor? residual=None) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        autocast=autocast.lower("x", "weight", "bias"),
        vmap=batching.broadcasting("x", "residual"),
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        trained=(5, 0),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`activation(x @ weight.T + bias) + residual`",
        operands=(
            "`x` is `[..., K]` and `weight` is `[N, K]`, in one dtype with `bias`, which "
            "broadcasts to the product. `activation` is `relu`, `gelu`, `gelu_tanh` or `silu`. A "
            "`residual` that changes the shape or dtype costs a second kernel"
        ),
        sharded_along=(
            "batch axes, rows or columns. Also `K`, without an activation, which gives a "
            "`Partial` result"
        ),
    )
)
