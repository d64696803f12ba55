"""`torch.ops.pypto.matmul`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.products.matmul import matmul as kernel
from pypto_ops.planning.gemm import gemm_parts, plan_split_k
from pypto_ops.registry import autocast, batching, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import as_matrix, sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import BOTH, DEEP, FLOATS, Operand
from pypto_ops.registry.sharding import Labels, Sharding, axis_labels, broadcast_labels
from pypto_ops.runtime.plan import Plan


def _outputs(a: Tensor, b: Tensor) -> Tensor:
    checks.require_one_float_dtype("matmul", a=a, b=b)
    if a.dim() == 0 or b.dim() == 0 or a.size(-1) != b.size(-min(b.dim(), 2)):
        raise LaunchError(
            f"pypto.matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}"
        )
    batch = checks.broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return a.new_empty((*batch, *a.shape[-2:-1], *columns))


def _as_matrices(out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A vector on the left is a row, and one on the right a column."""
    if b.dim() == 1:
        out, b = out.unsqueeze(-1), b.unsqueeze(-1)
    if a.dim() == 1:
        out, a = out.unsqueeze(-2), a.unsqueeze(-2)
    return out, a, b


def plan_matmul(plan: Plan, out: Tensor, a: Tensor, b: Tensor) -> None:
    out, a, b = _as_matrices(out, a, b)
    no_epilogue = {"HasBias": 0, "HasResidual": 0, "Activation": 0}
    if plan_split_k(plan, out, a, b, no_epilogue, [out, out]):
        return
    for part in gemm_parts(plan, a, b, [], [out]):
        plan.launch(kernel, part.block_dim, part.key, *part.inputs, *part.outputs, part.tiling)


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


def _sharding(a: Size, b: Size) -> Sharding:
    rows: Labels = ["m"] if len(a) > 1 else []
    cols: Labels = ["n"] if len(b) > 1 else []
    batch_a, batch_b = (broadcast_labels(x[:-2], a[:-2], b[:-2]) or [] for x in (a, b))
    batch = axis_labels(max(len(batch_a), len(batch_b)))
    return Sharding([[*batch_a, *rows, "k"], [*batch_b, "k", *cols]], [[*batch, *rows, *cols]])


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, a, b in product(FLOATS, BOTH, BOTH):
        yield Operand((2, 45, 300), dtype, a), Operand((2, 300, 70), dtype, b)
        yield Operand((5, DEEP), dtype, a), Operand((DEEP, 30), dtype, b)


define(
    Op(
        "matmul(Tensor a, Tensor b) -> Tensor",
        _outputs,
        plan_matmul,
        save=_save,
        backward=_backward,
        autocast=autocast.lower("a", "b"),
        vmap=_vmap,
        sharding=_sharding,
        reference=torch.matmul,
        samples=_samples,
        trained=(2,),
        layer_calls=lambda layer: {"matmul": (layer.rows, layer.weight)},
        summary="`a @ b`, with batches and 1-D operands as in `torch.matmul`",
        operands="One dtype",
        sharded_along="batch axes, rows or columns. Also `K`, which gives a `Partial` result",
    )
)
