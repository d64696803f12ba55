"""Plans launches of the kernels built on `kernels/tiling/gemm.py`."""

from __future__ import annotations

import dataclasses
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
    b1: Tensor | None = None,
) -> list[Part]:
    """The launches that fill contiguous `outputs`, of shape [..., M, N], from `a @ b`.

    Batch axes broadcast, and so do `extras`, the other inputs of an epilogue. `columns` are further
    extras that have one value per row. `vector_ops` is the epilogue's rough length, which guides
    tiling. It is zero for a kernel with no epilogue. `b1` has the shape of `b`, and is for a
    kernel that computes `a @ b1` too.
    """
    *batch, m, n = shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return []
    strides.require_contiguous(outputs)
    operands = [a, b] if b1 is None else [a, b, b1]
    if a.size(-1) == 0:
        a, b = plan.zeros((m, 1), a.dtype), plan.zeros((1, n), b.dtype)
        operands = [a, b, b][: len(operands)]
    operands = [strides.for_product(plan, x.expand(*batch, *x.shape[-2:])) for x in operands]
    if _is_transposed(operands[1]) != _is_transposed(operands[-1]):  # one key serves both
        operands[1:] = [plan.contiguous(x) for x in operands[1:]]
    extras = [strides.with_dense_rows(plan, extra.expand(shape)) for extra in extras]
    extras += [column.expand(*batch, m, 1) for column in columns]
    inputs, products = [*operands, *extras], len(operands) - 1
    return list(_parts(plan, inputs, list(outputs), vector_ops, products=products))


def _is_transposed(b: Tensor) -> bool:
    return not strides.is_dense_along(b, -1)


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
    products: int = 1,
) -> Iterator[Part]:
    """With `k_parts`, which are their count and the last one's K, `inputs` are the first part's."""
    a, b = inputs[:2]
    rights, extras = inputs[1 : 1 + products], inputs[1 + products :]
    trans_a = not strides.is_dense_along(a, -1)
    trans_b = _is_transposed(b) or all(x.size(-1) == 1 == x.stride(-2) for x in rights)
    batch = strides.collapse(strides.axes_of(inputs, a.dim() - 2))
    row_steps = (a.stride(-2), *[0] * products, *(extra.stride(-2) for extra in extras))
    rows = strides.Axis(a.size(-2), row_steps)
    # A batch that shares one B is one taller product.
    if batch and not trans_a and batch[-1].strides[0] and not any(batch[-1].strides[1:][:products]):
        if taller := strides.merge(batch[-1], rows):
            batch, rows = batch[:-1], taller
    if len(batch) > 2:
        for i in range(a.size(0)):
            sources, results = [x[i] for x in inputs], [x[i] for x in outputs]
            yield from _parts(plan, sources, results, vector_ops, products=products)
        return

    outer, inner = strides.pad(batch, 2, len(inputs))
    m, (k, n) = rows.size, b.shape[-2:]
    last_k = k
    if k_parts:
        inner, last_k = strides.Axis(k_parts[0], (k * a.stride(-1), k * b.stride(-2))), k_parts[1]
    policy = policy_for(plan.target)
    problem = GemmProblem(
        outer.size * inner.size, m, n, k, a.dtype, vector_ops, trans_a, trans_b, products
    )
    tile_m, tile_n, tile_k = policy.gemm_tile(plan, problem)
    tile = tile_m, min(tile_n, problem.widest_tile), tile_k
    pitches = (
        a.stride(-1) if trans_a else rows.strides[0],
        *(x.stride(-1 if trans_b else -2) for x in rights),
        *rows.strides[1 + products :],
    )
    steps = strides.table([outer, inner, strides.Axis(m, pitches)], 12)
    count, pieces = problem.tiles(*tile[:2]), policy.gemm_pieces(problem, *tile[:2])
    uncut = count if pieces == (1, 1) else count - count % policy.cube_blocks(count)
    tiling = GemmTiling(outer.size, inner.size, m, n, k, *tile, steps, last_k, uncut, *pieces)
    key = {"TransA": int(trans_a), "TransB": int(trans_b), "Overlap": int(policy.overlaps_products)}
    if vector_ops:
        key["Split"] = int(policy.splits_products)
    yield Part(policy.cube_blocks(count_pieces(tiling)), key, inputs, outputs, tiling)


def share_launch(
    plan: Plan, problems: Sequence[GemmProblem], tilings: Sequence[GemmTiling]
) -> tuple[int, list[tuple[GemmTiling, int]]] | None:
    """Deals the tiles of products that differ only in M, N and their epilogues to one launch.

    Returns the block count, and each product's new tiling with the block that takes its first tile.
    Returns None if a launch for each is quicker.
    """
    policy = policy_for(plan.target)
    merged = problems[0]._replace(
        vector_ops=max(x.vector_ops for x in problems),
        followers=tuple((x.m, x.n) for x in problems[1:]),
    )
    if not policy.gains_by_merging(merged, problems):
        return None
    if not policy.overlaps_products:  # each block takes a run of each product's tiles
        return policy.cube_blocks(max(map(count_pieces, tilings))), [(x, 0) for x in tilings]

    rows, cols, _ = policy.gemm_tile(plan, merged)
    count, (down, across) = merged.tiles(rows, cols), policy.gemm_pieces(merged, rows, cols)
    block_dim = policy.cube_blocks(count)
    uncut, dealt, result = count - count % block_dim, 0, []
    for problem, alone in zip(problems, tilings, strict=True):
        whole = min(uncut, problem.tiles(rows, cols))
        tiling = dataclasses.replace(
            alone, tile_m=rows, tile_n=cols, uncut=whole, pieces_down=down, pieces_across=across
        )
        result.append((tiling, dealt % block_dim))
        uncut, dealt = uncut - whole, dealt + count_pieces(tiling)
    return block_dim, result
