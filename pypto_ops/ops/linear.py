"""`torch.ops.pypto.linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.products.linear import linear as kernel
from pypto_ops.ops.activation import activation_code
from pypto_ops.ops.matmul import multiply_into
from pypto_ops.planning.gemm import plan_gemm
from pypto_ops.registry import autocast, batching, library
from pypto_ops.registry.gradients import as_matrix, needed, sum_to_shape

# The length of the epilogue, with the cast that ends it.
_VECTOR_OPS = {"none": 1, "relu": 2, "gelu": 24, "gelu_tanh": 9, "silu": 5}


def _product_shape(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> torch.Size:
    activation_code(activation)
    library.require_one_float_dtype("linear", x=x, weight=weight, bias=bias)
    if x.dim() == 0 or weight.dim() != 2 or x.size(-1) != weight.size(1):
        raise LaunchError(
            "pypto.linear needs x as [..., K] and weight as [N, K], "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    shape = torch.Size((*x.shape[:-1], weight.size(0)))
    if bias is not None and not _expands_to(bias, shape):
        raise LaunchError(f"pypto.linear cannot broadcast bias {list(bias.shape)} to {list(shape)}")
    return shape


def _expands_to(tensor: Tensor, shape: torch.Size) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def _is_fusible(residual: Tensor, x: Tensor, shape: torch.Size) -> bool:
    """Otherwise the residual changes the result's shape or dtype, and `add` sees to that."""
    return (
        residual.dtype is x.dtype and residual.device == x.device and _expands_to(residual, shape)
    )


def _allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(_product_shape(x, weight, bias, activation))
    if residual is None or _is_fusible(residual, x, out.shape):
        return out
    return torch.ops.pypto.add(out, residual)


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
) -> Tensor:
    shape = _product_shape(x, weight, bias, activation)
    if residual is not None and not _is_fusible(residual, x, shape):
        return torch.ops.pypto.add(_run(x, weight, bias, activation), residual)
    out = x.new_empty(shape)
    result, rows = (out, x) if x.dim() > 1 else (out[None], x[None])
    if bias is None and residual is None and activation == "none":
        multiply_into(result, rows, weight.t())
        return out

    key = {
        "HasBias": bias is not None,
        "HasResidual": residual is not None,
        "Activation": activation_code(activation),
    }
    # The kernel does not touch an absent input, so anything can stand in for it.
    extras = [result if extra is None else extra for extra in (bias, residual)]
    vector_ops = _VECTOR_OPS[activation] + 2 * sum(x is not None for x in (bias, residual))
    for launch in plan_gemm(rows, weight.t(), extras, [result], vector_ops=vector_ops):
        kernel[None, launch.block_dim, launch.epilogue_key | key, library.kernel_dtypes(a=x)](
            *launch.inputs, *launch.outputs, launch.tiling
        )
    return out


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


library.define(
    'linear(Tensor x, Tensor weight, Tensor? bias=None, str activation="none", '
    "Tensor? residual=None) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
    autocast=autocast.lower("x", "weight", "bias"),
    vmap=batching.broadcasting("x", "residual"),
)
