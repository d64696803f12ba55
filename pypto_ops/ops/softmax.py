"""`torch.ops.pypto.softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows import softmax as kernels
from pypto_ops.planning.rows import plan_rows
from pypto_ops.registry import autocast, batching, library
from pypto_ops.runtime.kernel import Kernel


def _axis(dim: int, rank: int) -> int:
    count = max(rank, 1)
    if not -count <= dim < count:
        raise LaunchError(f"pypto.softmax needs a dim from {-count} to {count - 1}, got {dim}")
    return dim % count


def _launch_along(
    dim: int, kernel: Kernel, cells: int, inputs: Sequence[Tensor], out: Tensor
) -> Tensor:
    *inputs, target = (torch.atleast_1d(x).movedim(dim, -1) for x in (*inputs, out))
    rows = target if target.is_contiguous() else out.new_empty(target.shape)
    for launch in plan_rows(inputs, [rows], cells):
        dtypes = library.kernel_dtypes(out=out)
        kernel[None, launch.block_dim, launch.key, dtypes](
            *launch.inputs, *launch.outputs, launch.tiling
        )
    if rows is not target:
        target.copy_(rows)
    return out


def _allocate(x: Tensor, dim: int = -1) -> Tensor:
    library.require_one_float_dtype("softmax", x=x)
    _axis(dim, x.dim())
    return x.new_empty(x.shape)


def _run(x: Tensor, dim: int = -1) -> Tensor:
    return _launch_along(dim, kernels.softmax, kernels.CELLS, [x], _allocate(x, dim))


def _allocate_backward(grad: Tensor, y: Tensor, dim: int) -> Tensor:
    library.require_one_float_dtype("_softmax_backward", grad=grad, y=y)
    return _allocate(y, dim)


def _run_backward(grad: Tensor, y: Tensor, dim: int) -> Tensor:
    out = _allocate_backward(grad, y, dim)
    return _launch_along(dim, kernels.softmax_backward, kernels.BACKWARD_CELLS, [grad, y], out)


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


library.define(
    "softmax(Tensor x, int dim=-1) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
    autocast=autocast.widen("x"),
    vmap=_vmap,
)
library.define(
    "_softmax_backward(Tensor grad, Tensor y, int dim) -> Tensor", _run_backward, _allocate_backward
)
