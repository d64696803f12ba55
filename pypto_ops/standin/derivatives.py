"""The ops whose gradients torch_npu computes with backward ops of its own."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pypto_ops._torch import DisableAutocast
from pypto_ops._torch.device import AutoDispatchBelowAutograd, peek_interpreter_stack
from pypto_ops.runtime.tracing import skipped_by_dynamo
from pypto_ops.standin.aten import forward

aten, npu = torch.ops.aten, torch.ops.npu
_aten = torch.library.Library("aten", "IMPL")
_npu = torch.library.Library("npu", "FRAGMENT")


def has_tangent(*tensors: Tensor) -> bool:
    """A traced graph enters forward mode without `forward_ad` knowing, so the level is given."""
    return any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def register_matmul() -> None:
    for name in ("matmul", "matmul.out"):
        _aten.impl(name, functools.partial(forward, name), "PrivateUse1")
    for key in ("PrivateUse1", "Meta"):
        _aten.impl("matmul_backward", _matmul_backward, key)

    # PyTorch has a derivative through `matmul_backward` too, but no tangent and no second one.
    differentiate = torch.library.get_kernel("aten::matmul", "AutogradPrivateUse1")

    @skipped_by_dynamo
    def matmul(keys: torch.DispatchKeySet, a: Tensor, b: Tensor) -> Tensor:
        if has_tangent(a, b):
            return aten.matmul.default.decompose(a, b)
        return differentiate.call_boxed(keys, a, b)

    @skipped_by_dynamo
    def matmul_backward(grad: Tensor | None, *args: Any) -> Any:
        if grad is None:
            return None, None
        if torch.is_grad_enabled() or has_tangent(grad, *args[:2]):
            return _matmul_backward(grad, *args)
        with AutoDispatchBelowAutograd():
            return aten.matmul_backward(grad, *args)

    _aten.impl("matmul", matmul, "AutogradPrivateUse1", with_keyset=True)
    _aten.impl("matmul_backward", matmul_backward, "AutogradPrivateUse1")


def register_indexing() -> None:
    for schema, kernel in _BACKWARD_OPS.items():
        _npu.impl(_npu.define(schema), kernel, "CompositeExplicitAutograd")
    _derive(aten.gather.default, _Gather)
    _derive(aten.repeat_interleave.self_int, _RepeatInterleave)
    repeat = functools.partial(forward, "repeat_interleave.self_int")
    _aten.impl("repeat_interleave.self_int", repeat, "PrivateUse1")


@skipped_by_dynamo
def _matmul_backward(grad: Tensor, a: Tensor, b: Tensor, wanted: list[bool]) -> Any:
    """Autograd sums over the batch axes along which an operand was broadcast."""
    left, right = a, b
    if b.dim() == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    a_grad = b_grad = None
    with DisableAutocast():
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


def _derive(op: Any, function: type[torch.autograd.Function]) -> None:
    """Forward mode and torch.func, which cannot run `function` here, get PyTorch's derivative."""
    original = torch.library.get_kernel(op, "AutogradPrivateUse1")

    @skipped_by_dynamo
    def kernel(keys: torch.DispatchKeySet, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if peek_interpreter_stack() or has_tangent(x):
            return original.call_boxed(keys, x, *args, **kwargs)

        def run() -> Tensor:
            with AutoDispatchBelowAutograd():
                return op(x, *args, **kwargs)

        return function.apply(run, x, *args) if x.requires_grad else run()

    _aten.impl(op, kernel, "AutogradPrivateUse1", with_keyset=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.dim = x.shape, dim
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        op = _gather_backward if torch.is_grad_enabled() else npu.npu_gather_backward
        return None, op(grad, ctx.shape, ctx.dim, ctx.saved_tensors[0], False), None, None


class _RepeatInterleave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, x: Tensor, *args: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.args = args
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        op = _repeat_backward if torch.is_grad_enabled() else npu.repeat_interleave_backward_int
        return None, op(grad, *ctx.saved_tensors, *ctx.args), *[None] * len(ctx.args)


@skipped_by_dynamo
def _gather_backward(grad: Tensor, shape: Any, dim: int, index: Tensor, sparse: bool) -> Tensor:
    return grad.new_zeros(shape).scatter_add(dim, index, grad)


@skipped_by_dynamo
def _repeat_backward(grad: Tensor, x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    axis, size = (0, x.numel()) if dim is None else (dim % x.dim(), x.size(dim))
    return grad.unflatten(axis, (size, repeats)).sum(axis + 1).reshape(x.shape)


_BACKWARD_OPS = {
    "npu_gather_backward(Tensor grad, SymInt[] self_size, int dim, Tensor index, "
    "bool sparse_grad) -> Tensor": _gather_backward,
    "repeat_interleave_backward_int(Tensor grad, Tensor self, SymInt repeats, "
    "int? dim=None) -> Tensor": _repeat_backward,
}
