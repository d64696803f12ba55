"""`torch.ops.pypto.moe_unpermute`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.experts import unpermute as kernels
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.strides import with_dense_rows
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import WITH_PARAMETERS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding
from pypto_ops.runtime.plan import Plan


def _outputs(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    checks.require_floats("moe_unpermute", rows=rows, weights=weights)
    checks.require_indices("moe_unpermute", index=index)
    if (rows.dim(), index.dim()) != (2, 2) or not checks.same_shape(index.shape, weights.shape):
        shapes = ", ".join(str(list(x.shape)) for x in (rows, index, weights))
        raise LaunchError(
            f"pypto.moe_unpermute needs rows [R, H], index [T, k] and weights [T, k], got {shapes}"
        )
    return rows.new_empty((index.size(0), rows.size(1)))


def _tiling(rows: Tensor, index: Tensor, grad_pitch: int = 0) -> Any:
    sizes = *index.shape, *rows.shape
    return kernels.UnpermuteTiling(*sizes, rows.stride(0), index.itemsize, grad_pitch)


def _plan(plan: Plan, out: Tensor, rows: Tensor, index: Tensor, weights: Tensor) -> None:
    if index.size(1) > kernels.MAX_TOP_K:
        raise LaunchError(
            f"pypto.moe_unpermute takes at most {kernels.MAX_TOP_K} rows for each token, "
            f"but index is {list(index.shape)}"
        )
    if out.numel() == 0 or index.numel() == 0:
        plan.fill(out, 0)
        return
    rows, policy = with_dense_rows(plan, rows), policy_for(plan.target)
    tiling, elements = _tiling(rows, index), index.numel() * rows.size(1)
    block_dim = min(kernels.count_segments(tiling), policy.vector_blocks(elements))
    args = rows, plan.contiguous(index), plan.contiguous(weights), out, tiling
    plan.launch(kernels.unpermute, block_dim, {"Traps": int(policy.can_trap)}, *args)


def _backward_outputs(
    grad: Tensor, rows: Tensor, index: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    checks.require_one_float_dtype("_moe_unpermute_backward", grad=grad, rows=rows)
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


def _plan_backward(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    rows: Tensor,
    index: Tensor,
    weights: Tensor,
) -> None:
    if rows.numel() == 0 or index.numel() == 0:
        for out in outputs:
            plan.fill(out, 0)
        return
    grad_rows, grad_weights = outputs
    grad, rows = (with_dense_rows(plan, x) for x in (grad, rows))
    index, tiling = plan.contiguous(index), _tiling(rows, index, grad.stride(0))
    jobs = max(index.numel(), rows.size(0))
    block_dim = min(jobs, policy_for(plan.target).vector_blocks(jobs * rows.size(1)))
    uses = plan.zeros(rows.shape[:1], torch.int32)
    plan.launch(kernels.count_uses, block_dim, {}, index, uses, tiling)

    is_fp32 = weights.dtype is torch.float32
    dots = grad_weights if is_fp32 else plan.empty(weights.shape, torch.float32)
    inputs = grad, rows, index, plan.contiguous(weights, torch.float32), uses
    plan.launch(kernels.unpermute_backward, block_dim, {}, *inputs, grad_rows, dots, tiling)
    if not is_fp32:
        plan.copy(grad_weights, dots)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_rows, grad_weights = torch.ops.pypto._moe_unpermute_backward(grad, *ctx.saved_tensors)
    return grad_rows, None, grad_weights


_TOKENS: Labels = ["t", "h"]
_ROWS: Labels = [None, "h"]
_CHOICES: Labels = ["t", None]


def _sharding(*shapes: Size) -> Sharding:
    return Sharding([_ROWS, _CHOICES, _CHOICES], [_TOKENS])


def _backward_sharding(*shapes: Size) -> Sharding:
    return Sharding([_TOKENS, _ROWS, _CHOICES, _CHOICES], [_ROWS, _CHOICES])


def _reference(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return (rows[index] * weights[..., None]).sum(1).to(rows.dtype)


def _permutation(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randperm(math.prod(shape), generator=generator).view(shape)


def _with_repeats(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(math.prod(shape), shape, generator=generator)


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, weight_dtype in WITH_PARAMETERS:
        index = Operand((300, 4), torch.int32, values=_permutation)
        yield Operand((1200, 26), dtype), index, Operand(index.shape, weight_dtype)
        index = Operand((11, 4), torch.int64, values=_with_repeats)
        yield Operand((44, 4500), dtype), index, Operand(index.shape, weight_dtype)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    tokens, top_k = math.prod(layer.batch) * layer.tokens, 4
    index = Operand((tokens, top_k), torch.int32, values=_permutation)
    rows = layer.operand(tokens * top_k, layer.width)
    return {"moe_unpermute": (rows, index, layer.operand(tokens, top_k))}


def _npu_peers(npu: Any, rows: Tensor, index: Tensor, weights: Tensor) -> dict[str, Any]:
    flat = index.flatten().int()
    return {"npu_moe_token_unpermute": lambda: npu.npu_moe_token_unpermute(rows, flat, weights)}


define(
    Op(
        "moe_unpermute(Tensor rows, Tensor index, Tensor weights) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        trained=(3,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`(rows[index] * weights[..., None]).sum(1)`, which undoes `moe_permute`",
        operands="See [experts.md](experts.md)",
        sharded_along="tokens, or the last axis of `rows`",
    )
)
define(
    Op(
        "_moe_unpermute_backward(Tensor grad, Tensor rows, Tensor index, Tensor weights)"
        " -> (Tensor, Tensor)",
        _backward_outputs,
        _plan_backward,
        sharding=_backward_sharding,
    )
)
