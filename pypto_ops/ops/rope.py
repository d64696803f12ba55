"""`torch.ops.pypto.rope`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows import interleaved_rope as pairs
from pypto_ops.kernels.rows.rope import CELLS, WHOLE_CELLS
from pypto_ops.kernels.rows.rope import rope as kernel
from pypto_ops.kernels.tiling.rowwise import chunk_shape
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.rows import band_parts, row_parts
from pypto_ops.planning.strides import with_dense_rows
from pypto_ops.registry import batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import WIDTHS, WITH_PARAMETERS, Layer, Operand
from pypto_ops.runtime.plan import Plan

WHOLE_HEADS = (64, 128, 256)  # the sizes at which a 950 transfers whole rows


def _outputs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    checks.require_floats("rope", x=x, cos=cos, sin=sin)
    if x.dim() == 0 or x.size(-1) % 2 != 0:
        raise LaunchError(f"pypto.rope needs an even last axis, but x is {list(x.shape)}")
    shape = checks.broadcast_shapes("rope", x.shape, cos.shape, sin.shape)
    dtype = torch.promote_types(torch.result_type(x, cos), torch.result_type(x, sin))
    return x.new_empty(shape, dtype=dtype)


def _plan_halves(
    plan: Plan, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False
) -> None:
    size = x.size(-1)
    is_whole = size in WHOLE_HEADS and policy_for(plan.target).prefers_long_transfers
    cells, span = (WHOLE_CELLS, size) if is_whole else (CELLS, size // 2)
    for part in row_parts(plan, [x, cos, sin], [out], cells, span=span):
        width = size // 2 if is_whole else part.key["Width"]
        key = {"Width": width, "Transposed": transposed, "Whole": is_whole}
        plan.launch(kernel, part.block_dim, key, *part.inputs, *part.outputs, part.tiling)


def _plan_pairs(plan: Plan, out: Tensor, *inputs: Tensor, transposed: bool = False) -> None:
    if out.numel() == 0:
        return
    if not policy_for(plan.target).has_vector_functions:
        _plan_pairs_as_halves(plan, out, *inputs, transposed=transposed)
        return
    dense = [with_dense_rows(plan, x.expand(out.shape)) for x in inputs]
    height = chunk_shape(pairs.WIDTH, pairs.CELLS, 0)[0]
    for part in band_parts(plan, dense, [out], out.size(-1), {"Width": pairs.WIDTH}, height):
        args = *part.inputs, *part.outputs, part.tiling
        plan.launch(pairs.interleaved_rope, part.block_dim, {"Transposed": transposed}, *args)


def _plan_pairs_as_halves(plan: Plan, out: Tensor, *inputs: Tensor, transposed: bool) -> None:
    """Copies each row's even elements to its first half, and the result back."""
    size = out.size(-1)

    def by_parity(x: Tensor) -> Tensor:
        return x.expand(*x.shape[:-1], size).unflatten(-1, (size // 2, 2)).mT

    x, cos, sin = (plan.contiguous(by_parity(x)).flatten(-2) for x in inputs)
    _plan_halves(plan, halves := plan.empty(out.shape, out.dtype), x, cos, sin, transposed)
    plan.copy(by_parity(out), halves.unflatten(-1, (2, size // 2)))


def _plan(plan: Plan, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    (_plan_pairs if interleaved else _plan_halves)(plan, out, x, cos, sin)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    x, cos, sin, ctx.interleaved = inputs
    ctx.x = x.shape, x.dtype
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ops = torch.ops.pypto
    x, cos, sin = ctx.saved_tensors
    needs_x, needs_cos, needs_sin = ctx.needs_input_grad[:3]
    grad_x = grad_cos = grad_sin = None
    if needs_x:
        backward = ops._interleaved_rope_backward if ctx.interleaved else ops._rope_backward
        grad_x = sum_to_shape(backward(grad, cos, sin), *ctx.x)
    # The op is linear in its two tables, so their gradients are the op with `grad` as one of them.
    if needs_cos:
        terms = ops._rope(x, grad, x.new_zeros(()), ctx.interleaved)
        grad_cos = sum_to_shape(terms, cos.shape, cos.dtype)
    if needs_sin:
        terms = ops._rope(x, x.new_zeros(()), grad, ctx.interleaved)
        grad_sin = sum_to_shape(terms, sin.shape, sin.dtype)
    return grad_x, grad_cos, grad_sin, None


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return torch.ops.pypto._rope.default(x, cos, sin, interleaved)


def _reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2) * sin
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def _samples() -> Iterator[tuple[Any, ...]]:
    for (x, tables), width in product(WITH_PARAMETERS, (*WIDTHS[:5], *WHOLE_HEADS)):
        yield Operand((2, 3, 7, width), x), Operand((7, width), tables), Operand((7, width), tables)
    for (x, tables), width in product(WITH_PARAMETERS, (26, 128, 250)):
        yield Operand((2, 3, 7, width), x), *[Operand((7, width), tables)] * 2, True


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    table = layer.operand(layer.tokens, layer.head_size)
    args = layer.by_head, table, table
    return {"rope": args, "interleaved rope": (*args, True)}


def _npu_peers(npu: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> dict[str, Any]:
    tables, mode = (cos[None, None], sin[None, None]), "interleave" if interleaved else "half"
    return {"npu_rotary_mul": lambda: npu.npu_rotary_mul(x, *tables, rotary_mode=mode)}


define(
    Op(
        "_rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        vmap=batching.broadcasting("x", "cos", "sin"),
        sharding=sharding.rows,
    )
)
define(
    Op(
        "rope(Tensor x, Tensor cos, Tensor sin, *, bool interleaved=False) -> Tensor",
        composite=_rope,
        reference=_reference,
        samples=_samples,
        trained=(3,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`x * cos + cat(-x[..., D/2:], x[..., :D/2]) * sin`",
        operands=(
            "`D`, the last axis, is even. `cos` and `sin` cover all of it, and broadcast and "
            "promote against `x`. For `x` as `[B, H, S, D]` they are `[S, D]` or `[B, 1, S, D]`. "
            "`interleaved` rotates neighbouring pairs in place of halves, which on a GPU costs a "
            "copy each way"
        ),
        sharded_along="any axis but the last",
    )
)
define(
    Op(
        "_rope_backward(Tensor grad, Tensor cos, Tensor sin) -> Tensor",
        _outputs,
        functools.partial(_plan_halves, transposed=True),
        sharding=sharding.rows,
    )
)
define(
    Op(
        "_interleaved_rope_backward(Tensor grad, Tensor cos, Tensor sin) -> Tensor",
        _outputs,
        functools.partial(_plan_pairs, transposed=True),
        sharding=sharding.rows,
    )
)
