"""Defines an op with `torch.library`, and checks what all ops require of their operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.ir.dtypes import DataType
from pypto_ops.registry import autocast as autocasting
from pypto_ops.registry import batching
from pypto_ops.runtime.replay import Replayed, new_shortcuts
from pypto_ops.runtime.torch_dtypes import FROM_TORCH

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_PLAIN_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).add(
    torch._C.DispatchKey.AutogradCPU
)

_library = torch.library.Library("pypto", "DEF")
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
REPLAYED: dict[str, Replayed] = {}  # by the op's name


def define(
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    *,
    autocast: autocasting.Rule | None = None,
    vmap: batching.Rule = batching.one_by_one,
) -> None:
    """`allocate` checks the arguments and makes the outputs, so it is also the fake.

    `run` must keep to the terms of `Replayed`.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.pypto, name).default
    replayed = REPLAYED[name] = Replayed(run, op._schema)
    _library.impl(name, replayed.entry(), "CompositeExplicitAutograd")
    qualified = f"pypto::{name}"

    def differentiate(ctx: Any, *grads: Any) -> Any:
        if backward is None:
            raise LaunchError(f"{qualified} has no derivative")
        with torch._C._DisableAutocast():  # the forward pass has settled the dtypes
            return backward(ctx, *grads)

    torch.library.register_fake(qualified, _on_one_device(allocate, op), lib=_library)
    IMPLEMENTATIONS[op] = run
    with_autograd = make_autograd_impl(op, Info(differentiate, save))
    _library.impl(name, _with_shortcut(with_autograd, replayed), "Autograd", with_keyset=True)
    batching.register(_library, op, vmap)
    if autocast:
        autocasting.register(_library, op, autocast)


def _on_one_device(allocate: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """One meta operand sends a call to the fake, which must not give an unwritten real tensor."""
    names = [argument.name for argument in op._schema.arguments]

    def fake(*args: Any) -> Any:
        result = allocate(*args)
        operands = [
            (name, x)
            for name, arg in zip(names, args, strict=False)
            for x in tree_leaves(arg)
            if isinstance(x, torch.Tensor)
        ]
        # A CPU tensor with no axes goes along with a tensor on any device.
        placed = [x for _, x in operands if x.dim() or x.device.type != "cpu"]
        if len({x.device for x in placed + tree_leaves(result)}) > 1:
            places = ", ".join(f"{name} on {x.device}" for name, x in operands)
            raise LaunchError(f"pypto.{op._opname}: tensors must share a device: {places}")
        return result

    return fake


def _with_shortcut(with_autograd: Callable[..., Any], replayed: Replayed) -> Callable[..., Any]:
    """Spares a plain call its second trip through the dispatcher, which is half of its cost."""
    is_grad_enabled, any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad
    shortcuts = new_shortcuts()

    def call(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents("a pypto op", args)
        if keys == _PLAIN_CPU_KEYS:
            result = shortcuts.run(*args)
            if result is None and not (is_grad_enabled() and any_requires_grad(*args)):
                result = replayed.replay(args, shortcuts)
            if result is not None:
                return result
        return with_autograd(keys, *args)

    return call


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


def kernel_dtypes(**tensors: torch.Tensor) -> dict[str, DataType]:
    """The last item in a launch's brackets."""
    return {name: FROM_TORCH[tensor.dtype] for name, tensor in tensors.items()}


def dense_or(vector: torch.Tensor | None, stand_in: torch.Tensor) -> torch.Tensor:
    """A kernel does not touch an absent input, so any tensor can stand in for it."""
    return stand_in if vector is None else vector.contiguous()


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
