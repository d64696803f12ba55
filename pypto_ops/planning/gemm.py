"""Plans launches of the kernels built on `kernels/tiling/gemm.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.products.matmul import matmul
from pypto_ops.kernels.products.sum_parts import SumTiling, count_segments, sum_parts
from pypto_ops.kernels.tiling.gemm import MAX_TILE, GemmTiling, count_pieces
from pypto_ops.planning import strides
from pypto_ops.planning.part import Part
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.policy.base import GemmProblem
from pypto_ops.runtime.plan import Plan


def gemm_parts(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    extras: Sequence[Tensor],
    outputs: Sequence[Tensor],
    columns: Sequence[Tensor] = (),
    vector_ops: int = 0,
) -> list[Part]:
    """The launches that fill contiguous `outputs`, of shape [..., M, N], from `a @ b`.

    Batch axes broadcast, and so do `extras`, the other inputs of an epilogue. `columns` are further
    extras that have one value per row. `vector_ops` is the epilogue's rough length, which guides
    tiling. It is zero for a kernel with no epilogue.
    """
    *batch, m, n = shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return []
    strides.require_contiguous(outputs)
    if a.size(-1) == 0:
        a, b = plan.zeros((m, 1), a.dtype), plan.zeros((1, n), b.dtype)
    a, b = (strides.for_product(plan, x.expand(*batch, *x.shape[-2:])) for x in (a, b))
    extras = [strides.with_dense_rows(plan, extra.expand(shape)) for extra in extras]
    extras += [column.expand(*batch, m, 1) for column in columns]
    return list(_parts(plan, [a, b, *extras], list(outputs), vector_ops))


def plan_split_k(
    plan: Plan, out: Tensor, a: Tensor, b: Tensor, key: dict[str, int], extras: Sequence[Tensor]
) -> bool:
    """Plans one product in parts of K, if that is quicker. Returns whether it has.

    `key` is a `SumKey`, and `extras` are the bias and the residual, which broadcast to `out`.
    """
    k, n = b.shape[-2:]
    if b.dim() > 2 or a.numel() == 0 or n == 0:
        return False
    m = a.numel() // k
    trans_a, trans_b = (not strides.is_dense_along(x, -1) for x in (a, b))
    problem = GemmProblem(1, m, n, k, a.dtype, 0, trans_a, trans_b)
    if (most := policy_for(plan.target).k_parts(problem)) == 1:
        return False
    depth = ceil_div(k, most * MAX_TILE // 4) * MAX_TILE // 4  # whole steps of L0
    count = ceil_div(k, depth)
    a, b = strides.for_product(plan, plan.reshape(a, (m, k))), strides.for_product(plan, b)
    parts = plan.empty((count, m, n), torch.float32)
    for part in _parts(
        plan, [a[:, :depth], b[:depth]], [parts], 0, (count, k - (count - 1) * depth)
    ):
        plan.launch(matmul, part.block_dim, part.key, a, b, parts, part.tiling)

    extras = [plan.reshape(x.expand(out.shape), (m, n)) for x in extras]
    extras = [strides.with_dense_rows(plan, x) for x in extras]
    tiling = SumTiling(count, m, n, *(x.stride(0) for x in extras))
    block_dim = min(count_segments(tiling), plan.target.workers(CoreKind.VECTOR))
    plan.launch(sum_parts, block_dim, key, parts, *extras, out, tiling)
    return True


def _parts(
    plan: Plan,
    inputs: list[Tensor],
    outputs: list[Tensor],
    vector_ops: int,
    k_parts: tuple[int, int] | None = None,
) -> Iterator[Part]:
    """With `k_parts`, which are their count and the last one's K, `inputs` are the first part's."""
    a, b, *extras = inputs
    trans_a = not strides.is_dense_along(a, -1)
    trans_b = not strides.is_dense_along(b, -1) or (b.size(-1) == 1 and b.stride(-2) == 1)
    batch = strides.collapse(strides.axes_of(inputs, a.dim() - 2))
    rows = strides.Axis(a.size(-2), (a.stride(-2), 0, *(extra.stride(-2) for extra in extras)))
    # A batch that shares one B is one taller product.
    if batch and not trans_a and batch[-1].strides[1] == 0 and batch[-1].strides[0]:
        if taller := strides.merge(batch[-1], rows):
            batch, rows = batch[:-1], taller
    if len(batch) > 2:
        for i in range(a.size(0)):
            yield from _parts(plan, [x[i] for x in inputs], [x[i] for x in outputs], vector_ops)
        return

    outer, inner = strides.pad(batch, 2, len(inputs))
    m, (k, n) = rows.size, b.shape[-2:]
    last_k = k
    if k_parts:
        inner, last_k = strides.Axis(k_parts[0], (k * a.stride(-1), k * b.stride(-2))), k_parts[1]
    policy = policy_for(plan.target)
    problem = GemmProblem(outer.size * inner.size, m, n, k, a.dtype, vector_ops, trans_a, trans_b)
    tile = policy.gemm_tile(plan, problem)
    pitches = (
        a.stride(-1) if trans_a else rows.strides[0],
        b.stride(-1 if trans_b else -2),
        *rows.strides[2:],
    )
    steps = strides.table([outer, inner, strides.Axis(m, pitches)], 12)
    count, pieces = problem.tiles(*tile[:2]), policy.gemm_pieces(problem, *tile[:2])
    uncut = count if pieces == (1, 1) else count - count % policy.cube_blocks(count)
    tiling = GemmTiling(outer.size, inner.size, m, n, k, *tile, steps, last_k, uncut, *pieces)
    key = {"TransA": int(trans_a), "TransB": int(trans_b), "Overlap": int(policy.overlaps_products)}
    if vector_ops:
        key["Split"] = int(policy.splits_products)
    yield Part(policy.cube_blocks(count_pieces(tiling)), key, inputs, outputs, tiling)
