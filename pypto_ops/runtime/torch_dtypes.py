"""The language's dtypes and PyTorch's."""

from __future__ import annotations

import torch

from pypto_ops.ir.dtypes import DataType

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
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
