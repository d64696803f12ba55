"""What ops require of their operands. These checks work on symbolic sizes too."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from pypto_ops._torch import tree_leaves
from pypto_ops.errors import LaunchError, LaunchTypeError

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int32, torch.int64)


def require_untracked(op: str, tensors: dict[str, torch.Tensor]) -> None:
    """For an op that writes in place. Autograd would go on as if nothing had been written."""
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            raise LaunchError(
                f"pypto.{op} writes in place and has no derivative, but {name} requires grad. "
                "Call it under torch.no_grad(), or detach the tensor"
            )


def refuse_tangents(op: str, args: Any) -> None:
    tensors = (x for x in tree_leaves(args) if isinstance(x, torch.Tensor))
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise LaunchError(f"{op} has no forward-mode derivative: use reverse mode")


def require_one_float_dtype(op: str, **tensors: torch.Tensor | None) -> None:
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    distinct = set(dtypes.values())
    if len(distinct) > 1 or distinct.pop() not in FLOAT_DTYPES:
        given = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise LaunchTypeError(f"pypto.{op} needs one dtype out of fp32, bf16 and fp16, but {given}")


def require_floats(op: str, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in FLOAT_DTYPES:
            raise LaunchTypeError(
                f"pypto.{op} needs {name} in fp32, bf16 or fp16, got {tensor.dtype}"
            )


def require_indices(op: str, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in INDEX_DTYPES:
            raise LaunchTypeError(f"pypto.{op} needs {name} in int32 or int64, got {tensor.dtype}")


def broadcast_shapes(op: str, *shapes: Any) -> torch.Size:
    if all(_is_concrete(shape) and shape == shapes[0] for shape in shapes):
        return torch.Size(shapes[0])
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise LaunchError(f"pypto.{op} cannot broadcast the shapes {listed}") from None


def _is_concrete(shape: Any) -> bool:
    """Comparing symbolic sizes would make a compiled graph depend on the answer."""
    return all(type(size) is int for size in shape)


def same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True))


def expands_to(tensor: torch.Tensor, shape: Any) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def empty_like(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty_like`, which on a plan's meta tensors is slow and imports SymPy."""
    if tensor.is_meta and tensor.is_contiguous():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)
    return torch.empty_like(tensor, dtype=dtype, device=device)
