"""`torch.ops.pypto.quant_matmul`."""

from __future__ import annotations

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.kernels.products.quant_matmul import quant_matmul as kernel
from pypto_ops.planning.gemm import plan_gemm
from pypto_ops.registry import library

# Past this, a sum of products of -128 would overflow int32.
MAX_K = 2**17 - 1
OPERAND_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(library.same_shape(tensor.shape, shape) for shape in shapes):
        listed = " or ".join(str(list(shape)) for shape in shapes)
        raise LaunchError(f"pypto.quant_matmul needs {name} as {listed}, got {list(tensor.shape)}")


def _allocate(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if a.dtype not in OPERAND_DTYPES or b.dtype is not a.dtype:
        raise LaunchTypeError(
            "pypto.quant_matmul needs both operands in int8, float8_e4m3fn or float8_e5m2, "
            f"but a is {a.dtype} and b is {b.dtype}"
        )
    library.require_floats("quant_matmul", scale_a=scale_a, scale_b=scale_b, bias=bias)
    if out_dtype not in (None, *library.FLOAT_DTYPES):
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


def _run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = _allocate(a, b, scale_a, scale_b, bias, out_dtype)
    per_row = scale_a.float().reshape(() if scale_a.numel() == 1 else (*a.shape[:-1], 1))
    per_column = scale_b.float().reshape(-1).expand(b.size(1)).contiguous()
    key = {"HasBias": bias is not None}
    bias = library.dense_or(bias, out)
    dtypes = library.kernel_dtypes(a=a, bias=bias, out=out)
    for launch in plan_gemm(a, b, [], [out], columns=[per_row], vector_ops=6):
        kernel[None, launch.block_dim, launch.epilogue_key | key, dtypes](
            *launch.inputs, per_column, bias, *launch.outputs, launch.tiling
        )
    return out


library.define(
    "quant_matmul(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
    "ScalarType? out_dtype=None) -> Tensor",
    _run,
    _allocate,
)
