"""Which calls the ops can take. A patched module hands any other to its original code."""

from __future__ import annotations

from typing import Any

import torch

from pypto_ops.registry.checks import FLOAT_DTYPES

# Other subclasses, such as quantized weights, have rules of their own for PyTorch's functions.
_PLAIN_TYPES = {"Tensor", "Parameter", "FakeTensor", "FunctionalTensor"}
_PLAIN_TYPES |= {"DTensor", "AsyncCollectiveTensor"}
_DEVICE_TYPES = ("cpu", "npu", "cuda")


def suit(*tensors: Any) -> bool:
    """None suits too."""
    for x in tensors:
        if x is not None and not (
            type(x).__name__ in _PLAIN_TYPES
            and x.dtype in FLOAT_DTYPES
            and x.device.type in _DEVICE_TYPES
            and x.layout is torch.strided
            and not x.is_nested
        ):
            return False
    return True
