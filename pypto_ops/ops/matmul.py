"""`torch.ops.pypto.matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.products.matmul import matmul as kernel
from pypto_ops.planning.gemm import plan_gemm
from pypto_ops.registry import autocast, batching, library
from pypto_ops.registry.gradients import as_matrix, sum_to_shape


def multiply_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    for launch in plan_gemm(a, b, [], [out]):
        kernel[None, launch.block_dim, launch.key, library.kernel_dtypes(a=a)](
            *launch.inputs, *launch.outputs, launch.tiling
        )


def _allocate(a: Tensor, b: Tensor) -> Tensor:
    library.require_one_float_dtype("matmul", a=a, b=b)
    if a.dim() == 0 or b.dim() == 0 or a.size(-1) != b.size(-min(b.dim(), 2)):
        raise LaunchError(
            f"pypto.matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}"
        )
    batch = library.broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return a.new_empty((*batch, *a.shape[-2:-1], *columns))


def _as_matrices(out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A vector on the left is a row, and one on the right a column."""
    if b.dim() == 1:
        out, b = out.unsqueeze(-1), b.unsqueeze(-1)
    if a.dim() == 1:
        out, a = out.unsqueeze(-2), a.unsqueeze(-2)
    return out, a, b


def _run(a: Tensor, b: Tensor) -> Tensor:
    out = _allocate(a, b)
    multiply_into(*_as_matrices(out, a, b))
    return out


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    matmul = torch.ops.pypto.matmul
    a, b = ctx.saved_tensors
    grad, left, right = _as_matrices(grad, a, b)
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = sum_to_shape(matmul(grad, right.mT), left.shape).reshape(a.shape)
    if ctx.needs_input_grad[1]:
        if right.dim() == 2:
            left, grad = as_matrix(left), as_matrix(grad)  # sums over the batch as it goes
        grad_b = sum_to_shape(matmul(left.mT, grad), right.shape).reshape(b.shape)
    return grad_a, grad_b


def _vmap(op: Any, size: int, args: Sequence[Tensor], batched: Sequence[bool]) -> Tensor:
    (a, b), (rank_a, rank_b) = (
        args,
        (x.dim() - extra for x, extra in zip(args, batched, strict=True)),
    )
    if rank_a == 0 or rank_b == 0:
        return batching.one_by_one(op, size, args, batched)
    matrices = [a.unsqueeze(-2) if rank_a == 1 else a, b.unsqueeze(-1) if rank_b == 1 else b]
    out = batching.broadcasting("a", "b")(op, size, matrices, batched)
    return out.squeeze([axis for axis, rank in ((-2, rank_a), (-1, rank_b)) if rank == 1])


library.define(
    "matmul(Tensor a, Tensor b) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
    autocast=autocast.lower("a", "b"),
    vmap=_vmap,
)
