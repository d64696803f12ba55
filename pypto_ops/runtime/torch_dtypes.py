"""The language's dtypes and PyTorch's."""

from __future__ import annotations

import torch

from pypto_ops.ir.dtypes import DataType, is_storage_only

TO_TORCH = {
    DataType.BOOL: torch.bool,
    DataType.INT8: torch.int8,
    DataType.INT16: torch.int16,
    DataType.INT32: torch.int32,
    DataType.INT64: torch.int64,
    DataType.UINT8: torch.uint8,
    DataType.UINT16: torch.uint16,
    DataType.UINT32: torch.uint32,
    DataType.UINT64: torch.uint64,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
    DataType.FP32: torch.float32,
    DataType.FP8E4M3FN: torch.float8_e4m3fn,
    DataType.FP8E5M2: torch.float8_e5m2,
    DataType.FP8E8M0: torch.float8_e8m0fnu,
    DataType.FP4E2M1: torch.float4_e2m1fn_x2,
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
TO_TORCH |= dict.fromkeys((DataType.HF8, DataType.FP4E1M2, DataType.INT4), torch.uint8)


# PyTorch has few ops on these, so kernels' callers use the signed ones.
_SIGNED = {DataType.UINT16: torch.int16, DataType.UINT32: torch.int32, DataType.UINT64: torch.int64}


def carriers(dtype: DataType) -> list[torch.dtype]:
    """Floats of 8 bits, and pairs of 4-bit elements, can also come as plain bytes."""
    other = torch.uint8 if is_storage_only(dtype) else _SIGNED.get(dtype)
    return [TO_TORCH[dtype], other] if other else [TO_TORCH[dtype]]


def can_carry(given: torch.dtype, dtype: DataType) -> bool:
    return given is TO_TORCH[dtype] or given in carriers(dtype)
