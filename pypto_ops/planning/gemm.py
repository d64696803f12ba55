"""Plans launches of the kernels built on `kernels/tiling/gemm.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from pypto_ops.kernels.tiling.gemm import GemmTiling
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
    a, b = (_as_operand(plan, x.expand(*batch, *x.shape[-2:])) for x in (a, b))
    extras = [strides.with_dense_rows(plan, extra.expand(shape)) for extra in extras]
    extras += [column.expand(*batch, m, 1) for column in columns]
    return list(_parts(plan, [a, b, *extras], list(outputs), vector_ops))


def _as_operand(plan: Plan, matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(-2) == 1 else strides.with_dense_rows(plan, matrix)


def _parts(
    plan: Plan, inputs: list[Tensor], outputs: list[Tensor], vector_ops: int
) -> Iterator[Part]:
    a, b, *extras = inputs
    trans_a = not strides.is_dense_along(a, -1)
    trans_b = not strides.is_dense_along(b, -1) or (b.size(-1) == 1 and b.stride(-2) == 1)
    batch = strides.collapse(strides.axes_of(inputs, a.dim() - 2))
    rows = strides.Axis(a.size(-2), (a.stride(-2), 0, *(extra.stride(-2) for extra in extras)))
    # A batch that shares one B is one taller product.
    if batch and not trans_a and batch[-1].strides[1] == 0:
        if taller := strides.merge(batch[-1], rows):
            batch, rows = batch[:-1], taller
    if len(batch) > 2:
        for i in range(a.size(0)):
            yield from _parts(plan, [x[i] for x in inputs], [x[i] for x in outputs], vector_ops)
        return

    outer, inner = strides.pad(batch, 2, len(inputs))
    m, (k, n) = rows.size, b.shape[-2:]
    policy = policy_for(plan.target)
    problem = GemmProblem(outer.size * inner.size, m, n, k, a.dtype, vector_ops, trans_a, trans_b)
    tile = policy.gemm_tile(plan, problem)
    pitches = (
        a.stride(-1) if trans_a else rows.strides[0],
        b.stride(-1 if trans_b else -2),
        *rows.strides[2:],
    )
    steps = strides.table([outer, inner, strides.Axis(m, pitches)], 12)
    tiling = GemmTiling(outer.size, inner.size, m, n, k, *tile, steps)
    key = {"TransA": int(trans_a), "TransB": int(trans_b)}
    if vector_ops:
        key["Split"] = int(policy.splits_products)
    yield Part(policy.cube_blocks(problem.tiles(*tile[:2])), key, inputs, outputs, tiling)
