"""`torch.ops.pypto.grouped_mm`, and the private op for the gradient of its weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.experts import grouped_mm as kernels
from pypto_ops.kernels.tiling.gemm import MAX_TILE, GemmTiling
from pypto_ops.planning import strides
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.policy.base import GemmProblem
from pypto_ops.registry import autocast, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import BOTH, FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.plan import Plan

_LAYER_EXPERTS = 8


def _outputs(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    checks.require_one_float_dtype("grouped_mm", a=a, b=b)
    checks.require_indices("grouped_mm", offs=offs)
    if not (
        (a.dim(), b.dim()) == (2, 3)
        and a.size(1) == b.size(1)
        and checks.same_shape(offs.shape, b.shape[:1])
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (a, b, offs))
        raise LaunchError(
            f"pypto.grouped_mm needs a [T, K], b [E, K, N] and offs [E], got {shapes}"
        )
    return a.new_empty((a.size(0), b.size(2)))


def _gemm_strides(a_pitch: int, b_step: int, b_pitch: int) -> list[int]:
    """The `strides` of a `GemmTiling`, in which only B may move on from group to group."""
    axes = [(0, 0), (0, b_step), (a_pitch, b_pitch)]
    return strides.table([strides.Axis(1, steps) for steps in axes], 12)


def _plan(plan: Plan, out: Tensor, a: Tensor, b: Tensor, offs: Tensor) -> None:
    if a.numel() == 0 or b.numel() == 0:
        plan.fill(out, 0)
        return
    m, (groups, k, n) = a.size(0), b.shape
    trans_b = b.stride(1) == 1 and (n == 1 or b.stride(2) != 1)
    a, b = (
        strides.for_l1(plan, a),
        strides.for_l1(plan, b.mT).mT if trans_b else strides.for_l1(plan, b),
    )
    # The plan cannot know the groups. Its tiles suit even ones, but are tall enough for skew.
    policy, live = policy_for(plan.target), min(groups, m)
    rows = min(m, ceil_div(m, live * MAX_TILE) * MAX_TILE)
    tile = policy.gemm_tile(plan, GemmProblem(live, rows, n, k, a.dtype, 0, False, trans_b))
    steps = _gemm_strides(a.stride(0), b.stride(0), b.stride(2 if trans_b else 1))
    tiling = GemmTiling(1, groups, m, n, k, *tile, steps)
    most_tiles = (live + (m - live) // tile[0]) * ceil_div(n, tile[1])
    key = {
        "TransB": int(trans_b),
        "Overlap": int(policy.overlaps_products),
        "Traps": int(policy.can_trap),
    }
    args = a, b, plan.contiguous(offs), out, offs.itemsize, tiling
    plan.launch(kernels.grouped_mm, policy.cube_blocks(most_tiles), key, *args)


def _weight_grad_outputs(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    checks.require_one_float_dtype("_grouped_weight_grad", a=a, b=b)
    return a.new_empty((offs.size(0), a.size(1), b.size(1)))


def _plan_weight_grad(plan: Plan, out: Tensor, a: Tensor, b: Tensor, offs: Tensor) -> None:
    if a.numel() == 0 or out.numel() == 0:
        plan.fill(out, 0)
        return
    k, (groups, m, n) = a.size(0), out.shape
    a, b = (strides.for_l1(plan, x) for x in (a, b))
    policy = policy_for(plan.target)
    problem = GemmProblem(groups, m, n, ceil_div(k, groups), a.dtype, 0, True, False)
    rows, cols, depth = policy.gemm_tile(plan, problem)
    depth = k if depth == problem.k else depth  # a group may be deeper than the average
    count, steps = problem.tiles(rows, cols), _gemm_strides(a.stride(0), 0, b.stride(0))
    tiling = GemmTiling(1, groups, m, n, k, rows, cols, depth, steps, uncut=count)
    key = {"Overlap": int(policy.overlaps_products)}
    args = a, b, plan.contiguous(offs), out, offs.itemsize, tiling
    plan.launch(kernels.grouped_weight_grad, policy.cube_blocks(count), key, *args)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offs = ctx.saved_tensors
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = torch.ops.pypto.grouped_mm(grad, b.mT, offs)
    if ctx.needs_input_grad[1]:
        # Autograd would copy a gradient whose layout is not that of its parameter.
        weight_grad = torch.ops.pypto._grouped_weight_grad
        grad_b = weight_grad(grad, a, offs).mT if b.stride(1) == 1 else weight_grad(a, grad, offs)
    return grad_a, grad_b, None


def _sharding(a: Size, b: Size, offs: Size) -> Sharding:
    return Sharding([[None, "k"], [None, "k", "n"], [None]], [[None, "n"]])


def _weight_grad_sharding(a: Size, b: Size, offs: Size) -> Sharding:
    return Sharding([[None, "m"], [None, "n"], [None]], [[None, "m", "n"]])


def _reference(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    bounds = [0, *offs.tolist()]
    groups = zip(pairwise(bounds), b.unbind(), strict=True)
    products = [a[start:end] @ weight for (start, end), weight in groups]
    return torch.cat([*products, a.new_zeros(a.size(0) - bounds[-1], b.size(2))])


def _running_totals(rows: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Of uneven groups that share `rows` rows, and of which the second is empty."""
    totals = torch.randint(rows + 1, shape, generator=generator).sort().values
    totals[1], totals[-1] = totals[0], rows
    return totals


@functools.cache  # so that equal calls are equal samples
def _offs(groups: int, rows: int, dtype: torch.dtype) -> Operand:
    return Operand((groups,), dtype, values=functools.partial(_running_totals, rows))


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, transposed in product(FLOATS, BOTH):
        offs = _offs(4, 600, checks.INDEX_DTYPES[transposed])
        yield Operand((640, 300), dtype), Operand((4, 300, 70), dtype, transposed), offs


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    rows, width = math.prod(layer.batch) * layer.tokens, layer.width
    weights = Operand((_LAYER_EXPERTS, width, width), layer.dtype, True, scale=width**-0.5)
    offs = _offs(_LAYER_EXPERTS, rows, torch.int32)
    return {"grouped_mm": (layer.operand(rows, width), weights, offs)}


def _npu_peers(npu: Any, a: Tensor, b: Tensor, offs: Tensor) -> dict[str, Any]:
    # One result, from groups of rows that are given as running totals in int64.
    options = {"group_list": offs.long(), "split_item": 2, "group_type": 0, "group_list_type": 0}
    return {"npu_grouped_matmul": lambda: npu.npu_grouped_matmul([a], [b], **options)[0]}


define(
    Op(
        "grouped_mm(Tensor a, Tensor b, Tensor offs) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        autocast=autocast.lower("a", "b"),
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        trained=(2,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`a[offs[e - 1] : offs[e]] @ b[e]` for each expert `e`, as `F.grouped_mm`",
        operands="See [experts.md](experts.md)",
        sharded_along="columns. Also `K`, which gives a `Partial` result",
    )
)
define(
    Op(
        "_grouped_weight_grad(Tensor a, Tensor b, Tensor offs) -> Tensor",
        _weight_grad_outputs,
        _plan_weight_grad,
        sharding=_weight_grad_sharding,
    )
)
