"""`torch.ops.pypto.quant_matmul`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.kernels.products.quant_matmul import quant_matmul as kernel
from pypto_ops.planning import strides
from pypto_ops.planning.gemm import gemm_parts
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import BOTH, WITH_PARAMETERS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding, axis_labels, broadcast_labels, without
from pypto_ops.runtime.plan import Plan

# Past this, a sum of products of -128 would overflow int32.
MAX_K = 2**17 - 1
OPERAND_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(checks.same_shape(tensor.shape, shape) for shape in shapes):
        listed = " or ".join(str(list(shape)) for shape in shapes)
        raise LaunchError(f"pypto.quant_matmul needs {name} as {listed}, got {list(tensor.shape)}")


def _outputs(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if a.dtype not in OPERAND_DTYPES or b.dtype is not a.dtype:
        raise LaunchTypeError(
            "pypto.quant_matmul needs both operands in int8, float8_e4m3fn or float8_e5m2, "
            f"but a is {a.dtype} and b is {b.dtype}"
        )
    checks.require_floats("quant_matmul", scale_a=scale_a, scale_b=scale_b, bias=bias)
    if out_dtype not in (None, *checks.FLOAT_DTYPES):
        raise LaunchTypeError(f"pypto.quant_matmul gives fp32, bf16 or fp16, not {out_dtype}")
    if a.dim() < 2 or b.dim() != 2 or a.size(-1) != b.size(0):
        raise LaunchError(
            "pypto.quant_matmul needs a as [..., M, K] and b as [K, N], "
            f"got {list(a.shape)} and {list(b.shape)}"
        )
    rows, (k, n) = a.shape[:-1], b.shape
    if a.dtype is torch.int8 and k > MAX_K:
        raise LaunchError(f"pypto.quant_matmul sums in int32, so K is at most {MAX_K}, got {k}")
    if scale_a.numel() != 1:
        _check_shape("scale_a, unless it has one element,", scale_a, rows, (*rows, 1))
    if scale_b.numel() != 1:
        _check_shape("scale_b, unless it has one element,", scale_b, (n,), (1, n))
    if bias is not None:
        _check_shape("bias", bias, (n,), (1, n))
    return a.new_empty((*rows, n), dtype=out_dtype or torch.float32)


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
    return Sharding([[*rows, None], [None, -1], per_row, *per_column], [[*rows, -1]])


def _reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    wide = torch.promote_types(scale_a.dtype, torch.float32)
    per_row = scale_a.reshape(() if scale_a.numel() == 1 else (*a.shape[:-1], 1))
    out = a.to(wide) @ b.to(wide) * per_row * scale_b.reshape(-1)
    out = out if bias is None else out + bias
    return out if wide is torch.float64 else out.to(out_dtype or wide)


def _samples() -> Iterator[tuple[Any, ...]]:
    scales = Operand((45,), torch.float32), Operand((70,), torch.float32)
    for dtype, (out, bias), a, b in product(OPERAND_DTYPES, WITH_PARAMETERS, BOTH, BOTH):
        operands = Operand((45, 300), dtype, a), Operand((300, 70), dtype, b)
        yield *operands, *scales, None, out
        yield *operands, *scales, Operand((70,), bias), out


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    a, b = (Operand(x.shape, torch.int8) for x in (layer.rows, layer.weight))
    scales = (Operand(shape, torch.float32, scale=1 / 128) for shape in (a.shape[:-1], b.shape[1:]))
    return {"quant_matmul": (a, b, *scales, None, layer.dtype)}


def _npu_peers(
    npu: Any, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: None, out_dtype: Any
) -> dict[str, Any]:
    options = {"pertoken_scale": scale_a, "output_dtype": out_dtype}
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
        summary="`(a @ b) * scale_a * scale_b + bias`, in int8 or fp8",
        operands=(
            "`a` is `[..., M, K]` and `b` is `[K, N]`, both int8, both `float8_e4m3fn` or both "
            "`float8_e5m2`. fp8 is summed in fp32. With int8, `K` is at most 131,071, so that the "
            "int32 sum is exact. A scale has one element, or else `scale_a` is `[..., M]` or "
            "`[..., M, 1]`, and `scale_b` is `[N]` or `[1, N]` like `bias`. The result is fp32 by "
            "default"
        ),
        sharded_along="batch axes, rows or columns",
    )
)
