"""`torch.ops.pypto.weight_quant_linear`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.kernels.quantized.dequantize import DEFAULT_ZERO
from pypto_ops.planning.quantized import per_byte, plan_weight_quant_matmul
from pypto_ops.registry import autocast, batching, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import needed, sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import WITH_PARAMETERS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding, axis_labels
from pypto_ops.runtime.plan import Plan

_NAME = "weight_quant_linear"
_INTEGER_ZEROS = (torch.int8, torch.uint8, torch.int32)
MIN_GROUP = 16  # so that one load of scales covers a block of the weight


def _outputs(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None
) -> Tensor:
    checks.require_floats(_NAME, x=x, scales=scales, bias=bias)
    if weight.dtype not in (torch.int8, torch.uint8):
        raise LaunchTypeError(
            f"pypto.{_NAME} needs weight in int8, or as pairs of 4 bits in uint8, "
            f"got {weight.dtype}"
        )
    if zeros is not None and zeros.dtype not in (*checks.FLOAT_DTYPES, *_INTEGER_ZEROS):
        raise LaunchTypeError(
            f"pypto.{_NAME} needs zeros in fp32, bf16, fp16, int8, uint8 or int32, "
            f"got {zeros.dtype}"
        )
    if x.dim() == 0 or weight.dim() != 2 or x.size(-1) != weight.size(1) * per_byte(weight.dtype):
        raise LaunchError(
            f"pypto.{_NAME} needs x as [..., K], and weight as int8 [N, K] or uint8 [N, K / 2], "
            f"got {list(x.shape)} and {weight.dtype} {list(weight.shape)}"
        )
    _check_groups(weight.size(0), x.size(-1), scales, zeros)
    if bias is not None and not checks.same_shape(bias.shape, weight.shape[:1]):
        raise LaunchError(f"pypto.{_NAME} needs bias as [{weight.size(0)}], got {list(bias.shape)}")
    return x.new_empty((*x.shape[:-1], weight.size(0)))


def _check_groups(n: int, k: int, scales: Tensor, zeros: Tensor | None) -> None:
    if scales.dim() != 2 or scales.size(0) != n:
        raise LaunchError(f"pypto.{_NAME} needs scales as [{n}, groups], got {list(scales.shape)}")
    if zeros is not None and not checks.same_shape(zeros.shape, scales.shape):
        raise LaunchError(
            f"pypto.{_NAME} needs zeros as {list(scales.shape)}, like scales, "
            f"got {list(zeros.shape)}"
        )
    groups = scales.size(1)
    if k != 0 and groups != 1 and (groups == 0 or k % (2 * groups) or k < MIN_GROUP * groups):
        raise LaunchError(
            f"pypto.{_NAME} needs one group, or equal groups of an even size of at least "
            f"{MIN_GROUP}, but K is {k} and scales has {groups} groups"
        )


def _plan(
    plan: Plan,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
) -> None:
    plan_weight_quant_matmul(plan, out, x, weight, scales, zeros, bias, backward=False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, scales, zeros, bias = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(weight, scales, zeros)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_x, _, needs_scales, needs_zeros, needs_bias = needed(ctx, 5)
    if needs_scales or needs_zeros:
        raise LaunchError(f"pypto.{_NAME} has no derivative for scales or zeros: detach them")
    grad_x = torch.ops.pypto._weight_quant_backward(grad, *ctx.saved_tensors) if needs_x else None
    grad_bias = sum_to_shape(grad, grad.shape[-1:], ctx.bias_dtype) if needs_bias else None
    return grad_x, None, None, None, grad_bias


def _weight_labels(scales: Size, zeros: Size | None) -> list[Labels | None]:
    """Those of `weight`, `scales` and `zeros`. Each part of K shares a single group's scale."""
    groups: Labels = ["n", None if scales[1] == 1 else "k"]
    return [["n", "k"], groups, None if zeros is None else groups]


def _sharding(
    x: Size, weight: Size, scales: Size, zeros: Size | None, bias: Size | None
) -> Sharding:
    rows = axis_labels(len(x))[:-1]
    inputs: list[Labels | None] = [[*rows, "k"], *_weight_labels(scales, zeros)]
    inputs.append(None if bias is None else ["n"])
    return Sharding(inputs, [[*rows, "n"]], addends=(4,), evenly="k")


def _backward_sharding(grad: Size, weight: Size, scales: Size, zeros: Size | None) -> Sharding:
    rows = axis_labels(len(grad))[:-1]
    return Sharding([[*rows, "n"], *_weight_labels(scales, zeros)], [[*rows, "k"]], evenly="k")


def _codes(weight: Tensor) -> Tensor:
    """[N, K], with one weight in each element."""
    if weight.dtype is torch.int8:
        return weight
    return torch.stack([weight & 15, weight >> 4], -1).flatten(-2)


def _zeros_or_default(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    default = 0 if weight.dtype is torch.int8 else DEFAULT_ZERO
    return torch.full_like(scales, default) if zeros is None else zeros


def _reference(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    groups = _codes(weight).to(wide).unflatten(1, (scales.size(1), -1))
    zeros = _zeros_or_default(weight, scales, zeros)
    dequantized = ((groups - zeros[..., None]) * scales[..., None]).flatten(1).to(x.dtype)
    return F.linear(x, dequantized, None if bias is None else bias.to(x.dtype))


def _random_bytes(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8)


def _weight(n: int, k: int, dtype: torch.dtype) -> Operand:
    return Operand((n, k // per_byte(dtype)), dtype, values=_random_bytes)


def _samples() -> Iterator[tuple[Any, ...]]:
    for (dtype, parameters), stored in product(WITH_PARAMETERS, (torch.uint8, torch.int8)):
        x, weight = Operand((5, 600), dtype), _weight(70, 600, stored)
        scales = Operand((70, 6), parameters, scale=1 / 128)
        yield x, weight, scales
        yield x, weight, scales, Operand((70, 6), parameters), Operand((70,), dtype)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    width = layer.width

    def call(dtype: torch.dtype, groups: int) -> tuple[Any, ...]:
        scales = Operand((width, groups), layer.dtype, scale=1 / 128)
        return layer.rows, _weight(width, width, dtype), scales

    groups = width // 128 if width % 128 == 0 else width // 24 if width % 24 == 0 else 1
    return {
        "weight_quant_linear, 4 bits": call(torch.uint8, groups),
        "weight_quant_linear, 8 bits": call(torch.int8, 1),
    }


def _npu_peers(
    npu: Any, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, bias: None
) -> dict[str, Any]:
    """torch_npu's 4-bit weights are signed, with eight in an int32, and its offset is added."""
    offsets = None if zeros is None else -zeros.t()
    if weight.dtype is torch.uint8:
        weight = (weight ^ 0x88).view(torch.int32)
        offsets = None if offsets is None else offsets + DEFAULT_ZERO
    size = 0 if scales.size(1) == 1 else x.size(-1) // scales.size(1)
    args = x, weight.t(), scales.t(), offsets
    return {
        "npu_weight_quant_batchmatmul": lambda: npu.npu_weight_quant_batchmatmul(
            *args, antiquant_group_size=size
        )
    }


define(
    Op(
        "weight_quant_linear(Tensor x, Tensor weight, Tensor scales, Tensor? zeros=None, "
        "Tensor? bias=None) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        autocast=autocast.lower("x", "bias"),
        vmap=batching.broadcasting("x"),
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        trained=(1,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`x @ ((weight - zeros) * scales).T + bias`, for a weight of 8 or 4 bits",
        operands="See [quantization.md](quantization.md). Only `x` and `bias` have gradients",
        sharded_along="batch axes, rows or columns. Also whole groups of `K`, which gives a "
        "`Partial` result",
    )
)


def _backward_outputs(grad: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.size(1) * per_byte(weight.dtype)))


def _backward_plan(
    plan: Plan, out: Tensor, grad: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None
) -> None:
    plan_weight_quant_matmul(plan, out, grad, weight, scales, zeros, None, backward=True)


define(
    Op(
        "_weight_quant_backward(Tensor grad, Tensor weight, Tensor scales, Tensor? zeros) "
        "-> Tensor",
        _backward_outputs,
        _backward_plan,
        vmap=batching.broadcasting("grad"),
        sharding=_backward_sharding,
    )
)
