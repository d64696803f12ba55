"""The ATen ops to which torch_npu gives other kernels or derivatives than PyTorch does.

They decide which ops a traced graph holds, and so what the backend must recognize on a board.
"""

from __future__ import annotations

import functools
import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from pypto_ops.runtime.tracing import skipped_by_dynamo
from pypto_ops.standin.aten import forward

aten = torch.ops.aten
_MASK_BITS = 128  # a dropout mask is a whole number of these

_library = torch.library.Library("aten", "IMPL")


def is_compatible() -> bool:
    """Whether torch_npu is asked to stay closer to PyTorch's own behaviour."""
    return os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"


def register() -> None:
    for name, kernel in (
        ("histc", _histc),
        ("native_dropout", _dropout),
        ("native_dropout_backward", _dropout_backward),
    ):
        _library.impl(name, skipped_by_dynamo(kernel), "PrivateUse1", allow_override=True)
    override_composite("softmax.int", _softmax)
    if not is_compatible():
        _register_matmul()


def override_composite(name: str, kernel: Any) -> None:
    """A tracer sees the ops that `kernel` calls, but under `inference_mode` the op itself."""
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl(name, skipped_by_dynamo(kernel), key)


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return aten._softmax(x.to(dtype or x.dtype), dim, False)


def _register_matmul() -> None:
    for name in ("matmul", "matmul.out"):
        _library.impl(name, functools.partial(forward, name), "PrivateUse1")
    for key in ("PrivateUse1", "Meta"):
        _library.impl("matmul_backward", _matmul_backward, key)

    # PyTorch has a derivative through `matmul_backward` too, but no tangent and no second one.
    differentiate = torch.library.get_kernel("aten::matmul", "AutogradPrivateUse1")

    @skipped_by_dynamo
    def matmul(keys: torch._C.DispatchKeySet, a: Tensor, b: Tensor) -> Tensor:
        if forward_ad._current_level >= 0:
            return aten.matmul.default.decompose(a, b)
        return differentiate.call_boxed(keys, a, b)

    @skipped_by_dynamo
    def matmul_backward(*args: Any) -> Any:
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return _matmul_backward(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return aten.matmul_backward(*args)

    _library.impl("matmul", matmul, "AutogradPrivateUse1", with_keyset=True)
    _library.impl("matmul_backward", matmul_backward, "AutogradPrivateUse1")


@skipped_by_dynamo
def _matmul_backward(grad: Tensor, a: Tensor, b: Tensor, wanted: list[bool]) -> Any:
    """Autograd sums over the batch axes along which an operand was broadcast."""
    left, right = a, b
    if b.dim() == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    a_grad = b_grad = None
    with torch._C._DisableAutocast():
        if wanted[0] and left.dim() == 2 < right.dim():
            a_grad = (_as_rows(grad.mT).mT @ _as_rows(right.mH)).view(a.shape)
        elif wanted[0]:
            a_grad = grad @ right.mH
        if wanted[1] and right.dim() == 2 < left.dim():
            b_grad = (_as_rows(left).mH @ _as_rows(grad)).view(b.shape)
        elif wanted[1]:
            b_grad = (left.mH @ grad).squeeze(-1) if b.dim() == 1 else left.mH @ grad
    return a_grad, b_grad


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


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
