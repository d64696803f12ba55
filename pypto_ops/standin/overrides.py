"""The ATen ops to which torch_npu gives other kernels or derivatives than PyTorch does.

They decide which ops a traced graph holds, and so what the backend must recognize on a board.
"""

from __future__ import annotations

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pypto_ops.runtime.tracing import skipped_by_dynamo
from pypto_ops.standin import derivatives
from pypto_ops.standin.aten import forward

aten = torch.ops.aten
_MASK_BITS = 128  # a dropout mask is a whole number of these

_library = torch.library.Library("aten", "IMPL")


def is_compatible() -> bool:
    """Whether torch_npu is asked to stay closer to PyTorch's own behaviour."""
    return os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"


def register() -> None:
    override_composite("softmax.int", _softmax)
    override_composite("_has_compatible_shallow_copy_type", _can_share_data)
    derivatives.register_indexing()
    if not is_compatible():
        derivatives.register_matmul()


def kernels() -> dict[str, Any]:
    """Those that take the place of a CPU kernel."""
    return {
        "histc": skipped_by_dynamo(_histc),
        "native_dropout": skipped_by_dynamo(_dropout),
        "native_dropout_backward": skipped_by_dynamo(_dropout_backward),
    }


def override_composite(name: str, kernel: Any) -> None:
    """A tracer sees the ops that `kernel` calls, but under `inference_mode` the op itself."""
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl(name, skipped_by_dynamo(kernel), key)


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return aten._softmax(x.to(dtype or x.dtype), dim, False)


def _can_share_data(x: Tensor, source: Tensor) -> bool:
    """If so, `Module.to` keeps a parameter and changes its data, and tied weights stay tied."""
    return all(y.device.type in ("cpu", "npu") and y.layout is torch.strided for y in (x, source))


def _histc(x: Tensor, *args: Any) -> Tensor:
    """The CPU's kernel takes no integers."""
    return forward("histc", x if x.is_floating_point() else x.double(), *args).to(x.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The mask has one bit for each element, although PyTorch's fake kernel gives a bool each."""
    result, mask = forward("native_dropout", x, p, train)
    if p in (0, 1) or train is False:
        return result, mask
    bits = F.pad(mask.flatten().byte(), (0, -mask.numel() % _MASK_BITS)).view(-1, 8)
    return result, (bits << _bit_numbers(x)).sum(1, dtype=torch.uint8)


def _dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype is torch.uint8:
        bits = (mask.unsqueeze(1) >> _bit_numbers(grad)) & 1
        mask = bits.flatten()[: math.prod(grad.shape)].view(grad.shape).bool()
    return forward("native_dropout_backward", grad, mask, scale)


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
