"""Whether a tensor's bytes are its values, as a kernel that is handed their address assumes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops._torch import FakeTensor
from pypto_ops.errors import LaunchError, LaunchTypeError


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def overlaps_itself(tensor: Tensor | None) -> bool:
    """Whether it is a broadcast."""
    axes = () if tensor is None else zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and not step for size, step in axes)


def is_abstract(tensor: Tensor) -> bool:
    """Whether it has a shape and no data."""
    return tensor.is_meta or (type(tensor) is not Tensor and isinstance(tensor, FakeTensor))


def is_on_npu(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu"


def copy_with_storage(tensor: Tensor) -> Tensor:
    """With the same strides and offset, since a `Ptr` may reach the whole allocation."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def shared_device(callee: str, tensors: dict[str, Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors.values()} or {torch.device("cpu")}
    if len(devices) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise LaunchError(f"{callee}: tensors must share a device: {places}")
    return devices.pop()


def check_storage(tensor: Tensor) -> None:
    try:
        storage = tensor.untyped_storage()
        address, size, needed = storage.data_ptr(), storage.nbytes(), span(tensor)
    except RuntimeError:  # such as one of `torch.vmap`
        address, size, needed = 0, 1, 1
    if needed and (end := needed + tensor.storage_offset() * tensor.element_size()) > size:
        raise LaunchError(f"its storage has {size} bytes, and its shape and strides need {end}")
    if needed and not address:
        raise LaunchTypeError(
            f"this {type(tensor).__name__} has no memory of its own. Pass a plain tensor, or wrap "
            "the launch in @pypto_ops.custom_op"
        )


def check_readable(tensor: Tensor) -> None:
    check_storage(tensor)
    if tensor.is_neg():
        raise LaunchError(
            "its negation is only a flag, which a kernel ignores. Call .resolve_neg()"
        )
    if tensor.is_conj():
        raise LaunchError(
            "its conjugation is only a flag, which a kernel ignores. Call .resolve_conj()"
        )


def check_writable(tensor: Tensor) -> None:
    """Autograd would go on with the derivative of the values that the kernel has replaced."""
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor)[1] is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        raise LaunchError(
            "it is written in place while autograd tracks it, so its derivative would be wrong. "
            "Write to a new tensor in a @pypto_ops.custom_op that has a backward pass, or use "
            "torch.no_grad()"
        )
