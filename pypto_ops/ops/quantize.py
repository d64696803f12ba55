"""`torch.ops.pypto.quantize` and `torch.ops.pypto.quantize_mx`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.quantized.quantize_mx import MX_BLOCK, NAN_CODE
from pypto_ops.planning.quantized import (
    FP4,
    largest_value,
    per_byte,
    plan_quantize,
    plan_quantize_mx,
)
from pypto_ops.registry import batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, Layer, Operand
from pypto_ops.runtime.plan import Plan

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
E8M0 = torch.float8_e8m0fnu
SCALED_DTYPES = (torch.int8, *FP8)
MX_DTYPES = (*FP8, FP4)
_FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by their codes


def _check(op: str, x: Tensor, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    checks.require_floats(op, x=x)
    if dtype not in allowed:
        names = " or ".join(str(option).removeprefix("torch.") for option in allowed)
        raise LaunchTypeError(f"pypto.{op} gives {names}, not {dtype}")
    if x.dim() == 0:
        raise LaunchError(f"pypto.{op} works along the last axis of x, which has none")


def _sharding(x: Size, *options: Any) -> sharding.Sharding:
    return sharding.along(-1, x, outputs=2)


def _in_blocks(x: Tensor, block: int) -> Tensor:
    """[..., blocks, block] in fp32 or more, with zeros after the last element."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    count = ceil_div(x.size(-1), block)
    return F.pad(wide, (0, count * block - x.size(-1))).unflatten(-1, (count, block))


# With fp32 scales


def _outputs(x: Tensor, dtype: torch.dtype, block: int | None) -> tuple[Tensor, Tensor]:
    _check("quantize", x, dtype, SCALED_DTYPES)
    if block is not None and block < 1:
        raise LaunchError(f"pypto.quantize needs a positive block or None, got {block}")
    blocks = 1 if block is None else ceil_div(x.size(-1), block)
    scales = x.new_empty((*x.shape[:-1], blocks), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scales


def _plan(
    plan: Plan, outputs: tuple[Tensor, Tensor], x: Tensor, dtype: torch.dtype, block: int | None
) -> None:
    if x.numel() == 0:
        plan.fill(outputs[1], 0)
    else:
        plan_quantize(plan, *outputs, x, min(block or x.size(-1), x.size(-1)))


def _reference(x: Tensor, dtype: torch.dtype, block: int | None) -> tuple[Tensor, Tensor]:
    k, least = x.size(-1), torch.finfo(torch.float32).tiny
    blocks = _in_blocks(x if k or block else F.pad(x, (0, 1)), min(block or k, k) or 1)
    maxima = blocks.abs().amax(-1, keepdim=True)
    divisors = (maxima / maxima.new_tensor(largest_value(dtype))).clamp(min=least)
    values = (blocks / divisors).flatten(-2)[..., :k]
    values = values.round().nan_to_num(0) if dtype is torch.int8 else values
    return values.to(dtype), divisors.where(maxima != 0, 0).squeeze(-1)


def _samples() -> Iterator[tuple[Any, ...]]:
    for given, dtype in product(FLOATS, SCALED_DTYPES):
        yield Operand((5, 384), given), dtype, 128
        yield Operand((5, 1000), given), dtype
        yield Operand((5, 9000), given), dtype


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    return {
        "quantize rows to int8": (layer.rows, torch.int8),
        "quantize blocks to fp8": (layer.rows, FP8[0], 128),
    }


def _npu_peers(npu: Any, x: Tensor, dtype: torch.dtype, block: int | None) -> dict[str, Any]:
    def by_rows() -> tuple[Tensor, Tensor]:
        values, scales = npu.npu_dynamic_quant(x, dst_type=dtype)
        return values, scales[..., None]

    if block is None:
        return {"npu_dynamic_quant": by_rows}
    options = {"dst_type": dtype, "row_block_size": 1, "col_block_size": block}
    return {"npu_dynamic_block_quant": lambda: npu.npu_dynamic_block_quant(x, **options)}


define(
    Op(
        "quantize(Tensor x, ScalarType dtype, int? block=None) -> (Tensor, Tensor)",
        _outputs,
        _plan,
        vmap=batching.broadcasting("x"),
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`(values, scales)` in int8 or fp8, with a scale for each row or block",
        operands="See [quantization.md](quantization.md)",
        sharded_along="any axis but the last",
    )
)


# With MX scales


def _mx_outputs(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    _check("quantize_mx", x, dtype, MX_DTYPES)
    *rows, k = x.shape
    if k % per_byte(dtype):
        raise LaunchError(f"pypto.quantize_mx packs fp4 in pairs, so K must be even, got {k}")
    values = x.new_empty((*rows, k // per_byte(dtype)), dtype=dtype)
    return values, x.new_empty((*rows, ceil_div(k, MX_BLOCK)), dtype=E8M0)


def _mx_plan(plan: Plan, outputs: tuple[Tensor, Tensor], x: Tensor, dtype: torch.dtype) -> None:
    if x.numel():
        plan_quantize_mx(plan, *outputs, x)


def _to_fp4(values: Tensor) -> Tensor:
    """PyTorch has no such cast. Codes rise by 2, 1 and 1/2 for each unit, from 0, 2 and 4 on."""
    size = values.abs()
    codes = torch.minimum(
        (2 * size).round(), torch.minimum(size.round() + 2, (size / 2).round() + 4)
    )
    codes = (codes + 8 * values.signbit()).to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(FP4)


def from_fp4(pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of `float4_e2m1fn_x2` pairs, whose last axis doubles."""
    sizes = torch.tensor(_FP4_SIZES, dtype=dtype, device=pairs.device)
    packed = pairs.view(torch.uint8).long()
    return torch.cat([sizes, -sizes])[torch.stack([packed & 15, packed >> 4], -1).flatten(-2)]


def _mx_reference(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    blocks, largest = _in_blocks(x, MX_BLOCK), largest_value(dtype)
    maxima = blocks.abs().amax(-1, keepdim=True)
    exponents = (maxima.frexp().exponent - math.frexp(largest)[1]).clamp(min=-127)
    exponents = exponents.where(maxima != 0, -127)
    values = blocks.ldexp(-exponents).clamp(-largest, largest).where(maxima.isfinite(), 0)
    values = values.flatten(-2)[..., : x.size(-1)]
    codes = (exponents + 127).where(maxima.isfinite(), NAN_CODE).squeeze(-1)
    return _to_fp4(values) if dtype is FP4 else values.to(dtype), codes.byte().view(E8M0)


def _mx_npu_peers(npu: Any, x: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    def call() -> tuple[Tensor, Tensor]:
        values, pairs = npu.npu_dynamic_mx_quant(x, dst_type=dtype)
        return values, pairs.flatten(-2)[..., : ceil_div(x.size(-1), MX_BLOCK)].view(E8M0)

    return {"npu_dynamic_mx_quant": call}


define(
    Op(
        "quantize_mx(Tensor x, ScalarType dtype) -> (Tensor, Tensor)",
        _mx_outputs,
        _mx_plan,
        vmap=batching.broadcasting("x"),
        sharding=_sharding,
        reference=_mx_reference,
        samples=lambda: ((Operand((45, 288), x), to) for x, to in product(FLOATS, MX_DTYPES)),
        layer_calls=lambda layer: {"quantize_mx to fp8": (layer.rows, FP8[0])},
        npu_peers=_mx_npu_peers,
        summary="`(values, scales)` in MXFP8 or MXFP4",
        operands="See [quantization.md](quantization.md)",
        sharded_along="any axis but the last",
    )
)
