"""`torch.ops.pypto.softmax`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows import softmax as kernels
from pypto_ops.planning.rows import row_parts
from pypto_ops.registry import autocast, batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, WIDTHS, Operand
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.kernel import Kernel
from pypto_ops.runtime.plan import Plan


def _axis(dim: int, rank: int) -> int:
    count = max(rank, 1)
    if not -count <= dim < count:
        raise LaunchError(f"pypto.softmax needs a dim from {-count} to {count - 1}, got {dim}")
    return dim % count


def _plan_along(
    plan: Plan, dim: int, kernel: Kernel, cells: int, inputs: Sequence[Tensor], out: Tensor
) -> None:
    *inputs, target = (torch.atleast_1d(x).movedim(dim, -1) for x in (*inputs, out))
    rows = target if target.is_contiguous() else plan.empty(target.shape, out.dtype)
    for part in row_parts(plan, inputs, [rows], cells):
        plan.launch(kernel, part.block_dim, part.key, *part.inputs, *part.outputs, part.tiling)
    if rows is not target:
        plan.copy(target, rows)


def _outputs(x: Tensor, dim: int) -> Tensor:
    checks.require_one_float_dtype("softmax", x=x)
    _axis(dim, x.dim())
    return x.new_empty(x.shape)


def _plan(plan: Plan, out: Tensor, x: Tensor, dim: int) -> None:
    _plan_along(plan, dim, kernels.softmax, kernels.CELLS, [x], out)


def _backward_outputs(grad: Tensor, y: Tensor, dim: int) -> Tensor:
    checks.require_one_float_dtype("_softmax_backward", grad=grad, y=y)
    return _outputs(y, dim)


def _plan_backward(plan: Plan, out: Tensor, grad: Tensor, y: Tensor, dim: int) -> None:
    _plan_along(plan, dim, kernels.softmax_backward, kernels.BACKWARD_CELLS, [grad, y], out)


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
    for dtype, width in product(FLOATS, WIDTHS):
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
