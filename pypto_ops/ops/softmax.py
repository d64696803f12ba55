"""`torch.ops.pypto.softmax`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows import softmax as kernels
from pypto_ops.kernels.rows import softmax_parts
from pypto_ops.kernels.tiling import rowwise
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.rows import row_parts
from pypto_ops.registry import autocast, batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, WIDE_ROW, WIDTHS, Operand
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.plan import Plan

_LOWEST = torch.finfo(torch.float32).min


def _axis(dim: int, rank: int) -> int:
    count = max(rank, 1)
    if not -count <= dim < count:
        raise LaunchError(f"pypto.softmax needs a dim from {-count} to {count - 1}, got {dim}")
    return dim % count


def _plan_along(
    plan: Plan, dim: int, plan_rows: Callable[..., None], out: Tensor, *given: Tensor
) -> None:
    target, *inputs = (torch.atleast_1d(x).movedim(dim, -1) for x in (out, *given))
    rows = target if target.is_contiguous() else plan.empty(target.shape, out.dtype)
    plan_rows(plan, rows, *inputs)
    if rows is not target:
        plan.copy(target, rows)


def _plan_rows(plan: Plan, out: Tensor, x: Tensor) -> None:
    if out.numel() == 0:
        return
    rows, segments = out.numel() // out.size(-1), -(-out.size(-1) // softmax_parts.WIDTH)
    cores = min(policy_for(plan.target).cores_per_row(rows, segments), softmax_parts.MAX_PARTS)
    if cores == 1:
        for part in row_parts(plan, [x], [out], kernels.CELLS, fits_wide_rows=x.itemsize == 2):
            args = *part.inputs, *part.outputs, _LOWEST, part.tiling
            plan.launch(kernels.softmax, part.block_dim, part.key, *args)
        return
    for part in row_parts(plan, [x], [out], kernels.CELLS, max_height=1):
        bands = rowwise.count_bands(part.tiling)
        statistics = plan.empty((bands, 2, cores), torch.float32)
        for kernel, extra in [
            (softmax_parts.scan_softmax_parts, _LOWEST),
            (softmax_parts.write_softmax_parts, part.outputs[0]),
        ]:
            args = *part.inputs, statistics, extra, cores, part.tiling
            plan.launch(kernel, bands * cores, {}, *args)


def _plan_backward_rows(plan: Plan, out: Tensor, grad: Tensor, y: Tensor) -> None:
    for part in row_parts(plan, [grad, y], [out], kernels.BACKWARD_CELLS):
        args = *part.inputs, *part.outputs, part.tiling
        plan.launch(kernels.softmax_backward, part.block_dim, part.key, *args)


def _outputs(x: Tensor, dim: int) -> Tensor:
    checks.require_one_float_dtype("softmax", x=x)
    _axis(dim, x.dim())
    return x.new_empty(x.shape)


def _plan(plan: Plan, out: Tensor, x: Tensor, dim: int) -> None:
    _plan_along(plan, dim, _plan_rows, out, x)


def _backward_outputs(grad: Tensor, y: Tensor, dim: int) -> Tensor:
    checks.require_one_float_dtype("_softmax_backward", grad=grad, y=y)
    return _outputs(y, dim)


def _plan_backward(plan: Plan, out: Tensor, grad: Tensor, y: Tensor, dim: int) -> None:
    _plan_along(plan, dim, _plan_backward_rows, out, grad, y)


def _save(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.dim = inputs[1]
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return torch.ops.pypto._softmax_backward(grad, *ctx.saved_tensors, ctx.dim), None


def _vmap(op: Any, size: int, args: Sequence[Any], batched: Sequence[bool]) -> Tensor:
    x, dim = args
    if x.dim() == 1:
        return batching.one_by_one(op, size, args, batched)
    return op(x, _axis(dim, x.dim() - 1) + 1)


def _sharding(*args: Any) -> Sharding:
    rank, dim = len(args[0]), args[-1]
    return sharding.along(dim if dim < 0 else dim - rank, *args)


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, width in product(FLOATS, (*WIDTHS, WIDE_ROW, 40000)):  # the last spans cores
        yield Operand((5, width), dtype), -1


define(
    Op(
        "softmax(Tensor x, int dim=-1) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        autocast=autocast.widen("x"),
        vmap=_vmap,
        sharding=_sharding,
        reference=torch.softmax,
        samples=_samples,
        trained=(1,),
        layer_calls=lambda layer: {"softmax": (layer.rows,)},
        summary="`torch.softmax`",
        operands=(
            "Any `dim` but the last costs a copy each way. A row of `-inf` gives NaN, as in PyTorch"
        ),
        sharded_along="any axis but `dim`",
    )
)
define(
    Op(
        "_softmax_backward(Tensor grad, Tensor y, int dim) -> Tensor",
        _backward_outputs,
        _plan_backward,
        sharding=_sharding,
    )
)
