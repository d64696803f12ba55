"""`torch.ops.pypto.quant_matmul`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.products.quant_matmul import quant_matmul as kernel
from pypto_ops.kernels.quantized.block_scaled_matmul import SCALED_BLOCK
from pypto_ops.kernels.quantized.quantize_mx import MX_BLOCK
from pypto_ops.ops.quantize import E8M0, FP8, MX_DTYPES, SCALED_DTYPES, from_fp4
from pypto_ops.planning import strides
from pypto_ops.planning.gemm import gemm_parts
from pypto_ops.planning.quantized import FP4, per_byte, plan_block_scaled_matmul, plan_mx_matmul
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import BOTH, FLOATS, WITH_PARAMETERS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding, axis_labels, broadcast_labels, without
from pypto_ops.runtime.plan import Plan

# Past this, a sum of products of -128 would overflow int32.
MAX_K = 2**17 - 1


def _check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(checks.same_shape(tensor.shape, shape) for shape in shapes):
        listed = " or ".join(str(list(shape)) for shape in shapes)
        raise LaunchError(f"pypto.quant_matmul needs {name} as {listed}, got {list(tensor.shape)}")


def _has_blocks(n: int, scale_a: Size, scale_b: Size) -> bool:
    """Whether the scales' shapes are those of blocks, and cannot be those of rows and columns."""
    if len(scale_a) < 2 or len(scale_b) != 2 or scale_a[-1] != scale_b[0]:
        return False
    return scale_b[0] != 1 or (scale_b[1] != 1 and scale_b[1] != n)


def _check_dtypes(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    given = f"but a is {a.dtype} and b is {b.dtype}"
    if E8M0 not in (scale_a.dtype, scale_b.dtype):
        if a.dtype not in SCALED_DTYPES or b.dtype is not a.dtype:
            raise LaunchTypeError(
                "pypto.quant_matmul needs both operands in int8, float8_e4m3fn or float8_e5m2, or "
                f"with MX scales in float4_e2m1fn_x2, {given}"
            )
        checks.require_floats("quant_matmul", scale_a=scale_a, scale_b=scale_b)
    elif scale_a.dtype is not scale_b.dtype:
        raise LaunchTypeError(
            "pypto.quant_matmul needs both scales in float8_e8m0fnu or neither, "
            f"but scale_a is {scale_a.dtype} and scale_b is {scale_b.dtype}"
        )
    elif a.dtype not in MX_DTYPES or b.dtype is not a.dtype:
        raise LaunchTypeError(
            "pypto.quant_matmul with MX scales needs both operands in float8_e4m3fn, float8_e5m2 "
            f"or float4_e2m1fn_x2, {given}"
        )


def _check_scales(a: Tensor, n: int, scale_a: Tensor, scale_b: Tensor) -> None:
    rows, k = a.shape[:-1], a.size(-1) * per_byte(a.dtype)
    if scale_a.dtype is E8M0:
        blocks = ceil_div(k, MX_BLOCK)
        _check_shape("an MX scale_a", scale_a, (*rows, blocks))
        _check_shape("an MX scale_b", scale_b, (blocks, n))
    elif _has_blocks(n, scale_a.shape, scale_b.shape):
        blocks, what = ceil_div(k, SCALED_BLOCK), f", for blocks of {SCALED_BLOCK},"
        _check_shape(f"scale_a{what}", scale_a, (*rows, blocks))
        _check_shape(f"scale_b{what}", scale_b, (blocks, ceil_div(n, SCALED_BLOCK)), (blocks, n))
    else:
        if a.dtype is torch.int8 and k > MAX_K:
            raise LaunchError(f"pypto.quant_matmul sums in int32, so K is at most {MAX_K}, got {k}")
        what = ", unless it has one element or both scales are for blocks,"
        if scale_a.numel() != 1:
            _check_shape(f"scale_a{what}", scale_a, rows, (*rows, 1))
        if scale_b.numel() != 1:
            _check_shape(f"scale_b{what}", scale_b, (n,), (1, n))


def _outputs(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    _check_dtypes(a, b, scale_a, scale_b)
    checks.require_floats("quant_matmul", bias=bias)
    if out_dtype not in (None, *checks.FLOAT_DTYPES):
        raise LaunchTypeError(f"pypto.quant_matmul gives fp32, bf16 or fp16, not {out_dtype}")
    if a.dim() < 2 or b.dim() != 2 or a.size(-1) != b.size(0):
        raise LaunchError(
            "pypto.quant_matmul needs a as [..., M, K] and b as [K, N], "
            f"got {list(a.shape)} and {list(b.shape)}"
        )
    n = b.size(1)
    _check_scales(a, n, scale_a, scale_b)
    if bias is not None:
        _check_shape("bias", bias, (n,), (1, n))
    return a.new_empty((*a.shape[:-1], n), dtype=out_dtype or torch.float32)


def _plan(
    plan: Plan,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    if scale_a.dtype is E8M0:
        plan_mx_matmul(plan, out, a, b, scale_a, scale_b, bias)
        return
    if _has_blocks(b.size(1), scale_a.shape, scale_b.shape):
        plan_block_scaled_matmul(plan, out, a, b, scale_a, scale_b, bias)
        return
    per_row = plan.contiguous(scale_a, torch.float32)
    per_row = per_row.view(() if scale_a.numel() == 1 else (*a.shape[:-1], 1))
    per_column = plan.contiguous(plan.reshape(scale_b, (-1,)).expand(b.size(1)), torch.float32)
    key = {"HasBias": bias is not None}
    bias = strides.dense_or(plan, bias, out)
    for part in gemm_parts(plan, a, b, [], [out], columns=[per_row], vector_ops=6):
        args = *part.inputs, per_column, bias, *part.outputs, part.tiling
        plan.launch(kernel, part.block_dim, part.key | key, *args)


def _sharding(
    a: Size, b: Size, scale_a: Size, scale_b: Size, bias: Size | None, out_dtype: Any
) -> Sharding:
    rows: Labels = axis_labels(len(a))[:-1]
    per_row: Labels = [None] * len(scale_a)
    if scale_a.numel() != 1:
        per_row[: len(rows)] = rows
    per_column = [without(-2, broadcast_labels(x, b)) for x in (scale_b, bias)]
    inputs: list[Labels | None] = [[*rows, None], [None, -1], per_row, *per_column]
    if not _has_blocks(b[1], scale_a, scale_b) or scale_b[1] in (1, b[1]):
        return Sharding(inputs, [[*rows, -1]])
    # Columns that share their scales must stay together.
    if b[1] % SCALED_BLOCK == 0:
        return Sharding(inputs, [[*rows, -1]], evenly=-1)
    return Sharding([without(-1, x) for x in inputs], [[*rows, None]])


def _dequantized(rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """K is the last axis of both. The number of scales tells the size of their blocks."""
    values = from_fp4(rows, dtype) if rows.dtype is FP4 else rows.to(dtype)
    k = values.size(-1)
    block = SCALED_BLOCK if scales.size(-1) == ceil_div(k, SCALED_BLOCK) else MX_BLOCK
    return values * scales.to(dtype).repeat_interleave(block, -1)[..., :k]


def _reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    wide, n = torch.float64 if scale_a.dtype is torch.float64 else torch.float32, b.size(1)
    if a.dtype is FP4 or scale_a.dtype is E8M0 or _has_blocks(n, scale_a.shape, scale_b.shape):
        if scale_b.size(1) != n:
            scale_b = scale_b.repeat_interleave(SCALED_BLOCK, 1)[:, :n]
        out = _dequantized(a, scale_a, wide) @ _dequantized(b.t(), scale_b.t(), wide).t()
    else:
        per_row = scale_a.reshape(() if scale_a.numel() == 1 else (*a.shape[:-1], 1))
        out = a.to(wide) @ b.to(wide) * per_row * scale_b.reshape(-1)
    out = out if bias is None else out + bias
    return out if wide is torch.float64 else out.to(out_dtype or wide)


def _fp4_pairs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(FP4)


def _powers_of_two(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return 2.0 ** torch.randint(-4, 0, shape, generator=generator)


def _mx_operands(rows: tuple[int, ...], k: int, n: int, dtype: torch.dtype) -> list[Operand]:
    values, stored, blocks = (
        _fp4_pairs if dtype is FP4 else None,
        k // per_byte(dtype),
        ceil_div(k, MX_BLOCK),
    )
    return [
        Operand((*rows, stored), dtype, values=values),
        Operand((stored, n), dtype, transposed=True, values=values),
        Operand((*rows, blocks), E8M0, values=_powers_of_two),
        Operand((blocks, n), E8M0, transposed=True, values=_powers_of_two),
    ]


def _block_operands(rows: tuple[int, ...], k: int, n: int, dtype: torch.dtype) -> list[Operand]:
    blocks = ceil_div(k, SCALED_BLOCK)
    return [
        Operand((*rows, k), dtype),
        Operand((k, n), dtype, transposed=True),
        Operand((*rows, blocks), torch.float32, scale=1 / 8),
        Operand((blocks, ceil_div(n, SCALED_BLOCK)), torch.float32, transposed=True, scale=1 / 8),
    ]


def _samples() -> Iterator[tuple[Any, ...]]:
    for out in FLOATS:
        for dtype in MX_DTYPES:
            yield *_mx_operands((45,), 320, 70, dtype), Operand((70,), out), out
        for dtype in SCALED_DTYPES:
            yield *_block_operands((45,), 300, 150, dtype), Operand((150,), out), out
    scales = Operand((45,), torch.float32), Operand((70,), torch.float32)
    for dtype, (out, bias), a, b in product(SCALED_DTYPES, WITH_PARAMETERS, BOTH, BOTH):
        operands = Operand((45, 300), dtype, a), Operand((300, 70), dtype, b)
        yield *operands, *scales, None, out
        yield *operands, *scales, Operand((70,), bias), out


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    a, b = (Operand(x.shape, torch.int8) for x in (layer.rows, layer.weight))
    scales = (Operand(shape, torch.float32, scale=1 / 128) for shape in (a.shape[:-1], b.shape[1:]))
    sizes, options = (a.shape[:-1], layer.width, layer.width, FP8[0]), (None, layer.dtype)
    return {
        "quant_matmul": (a, b, *scales, *options),
        "quant_matmul, MXFP8": (*_mx_operands(*sizes), *options),
        "quant_matmul, fp8 in blocks": (*_block_operands(*sizes), *options),
    }


def _in_pairs(scales: Tensor) -> Tensor:
    """MX scales with K along their rows, as torch_npu takes them: bytes, as [rows, K / 64, 2]."""
    codes = scales.view(torch.uint8)
    return torch.nn.functional.pad(codes, (0, codes.size(1) % 2)).contiguous().unflatten(1, (-1, 2))


def _npu_peers(
    npu: Any, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: None, out_dtype: Any
) -> dict[str, Any]:
    options = {"pertoken_scale": scale_a, "output_dtype": out_dtype}
    if scale_a.dtype is E8M0:
        options |= dict.fromkeys(("scale_dtype", "pertoken_scale_dtype"), npu.float8_e8m0fnu)
        options |= {"pertoken_scale": _in_pairs(scale_a), "group_sizes": [1, 1, MX_BLOCK]}
        scale_b = _in_pairs(scale_b.t()).transpose(0, 1)
    elif scale_a.dim() == a.dim():
        options["group_sizes"] = [1, SCALED_BLOCK, SCALED_BLOCK]
    return {"npu_quant_matmul": lambda: npu.npu_quant_matmul(a, b, scale_b, **options)}


define(
    Op(
        "quant_matmul(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
        "ScalarType? out_dtype=None) -> Tensor",
        _outputs,
        _plan,
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`(a * scale_a) @ (b * scale_b) + bias`, in int8, fp8 or fp4",
        operands="See [quantization.md](quantization.md)",
        sharded_along="batch axes, rows or columns, but not within a block of columns",
    )
)
