"""`torch.autocast("npu")` for the stand-in: products in 16 bits, normalization and loss in fp32."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pypto_ops.runtime.tracing import skipped_by_dynamo

_KEY = "AutocastPrivateUse1"
_LOWERED = (
    *("mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv", "matmul", "linear"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
)
_WIDENED = ("softmax.int", "log_softmax.int", "layer_norm", "cross_entropy_loss", "mse_loss")

_aten = torch.library.Library("aten", "IMPL")
_other_ops = torch.library.Library("_", "IMPL")


def register() -> None:
    _other_ops.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in (*_LOWERED, *_WIDENED):
        _aten.impl(name, functools.partial(_cast_and_call, name), _KEY)


@skipped_by_dynamo
def _cast_and_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("npu") if name in _LOWERED else torch.float32
    op = getattr(torch.ops.aten, name.partition(".")[0])
    with torch.autocast("npu", enabled=False):
        return op(*(x.to(dtype) if _is_eligible(x) else x for x in args), **kwargs)


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == "npu"
        and value.dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
