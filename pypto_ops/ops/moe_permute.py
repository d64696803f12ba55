"""`torch.ops.pypto.moe_permute`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.experts import permute as kernels
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.strides import with_dense_rows
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.plan import Plan

_MAX_BLOCKS = 128  # each reads the counts of all
_SAMPLE_EXPERTS = 40

_Outputs = tuple[Tensor, Tensor, Tensor]


def _outputs(x: Tensor, experts: Tensor, num_experts: int) -> _Outputs:
    checks.require_floats("moe_permute", x=x)
    checks.require_indices("moe_permute", experts=experts)
    if (x.dim(), experts.dim()) != (2, 2) or x.size(0) != experts.size(0):
        raise LaunchError(
            "pypto.moe_permute needs x [T, H] and experts [T, k], "
            f"got {list(x.shape)} and {list(experts.shape)}"
        )
    if not 1 <= num_experts <= kernels.MAX_EXPERTS:
        raise LaunchError(
            f"pypto.moe_permute needs num_experts from 1 to {kernels.MAX_EXPERTS}, "
            f"got {num_experts}"
        )
    return (
        x.new_empty((experts.numel(), x.size(1))),
        x.new_empty(num_experts, dtype=torch.int32),
        x.new_empty(experts.shape, dtype=torch.int32),
    )


def _plan(plan: Plan, outputs: _Outputs, x: Tensor, experts: Tensor, num_experts: int) -> None:
    (rows, offs, _), (tokens, top_k) = outputs, experts.shape
    if top_k > kernels.MAX_TOP_K or experts.numel() > kernels.MAX_CHOICES:
        raise LaunchError(
            f"pypto.moe_permute takes at most {kernels.MAX_TOP_K} experts for each token, and "
            f"{kernels.MAX_CHOICES} in all, but experts is {list(experts.shape)}"
        )
    if experts.numel() == 0:
        plan.fill(offs, 0)
        return
    x, experts = with_dense_rows(plan, x), plan.contiguous(experts)
    policy = policy_for(plan.target)
    block_dim = min(experts.numel(), policy.vector_blocks(rows.numel()), _MAX_BLOCKS)
    table = plan.empty((block_dim, num_experts + 1), torch.float32)
    tiling = kernels.PermuteTiling(
        tokens, top_k, num_experts, x.size(1), x.stride(0), experts.itemsize
    )
    plan.launch(kernels.count_choices, block_dim, {}, experts, table, tiling)
    key = {"Traps": int(policy.can_trap)}
    plan.launch(kernels.permute, block_dim, key, x, experts, table, *outputs, tiling)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Outputs) -> None:
    ctx.save_for_backward(output[2])


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    (index,) = ctx.saved_tensors
    ones = torch.ones_like(index, dtype=grad.dtype)
    return torch.ops.pypto.moe_unpermute(grad, index, ones), None, None


def _sharding(x: Size, experts: Size, num_experts: int) -> Sharding:
    return Sharding([[None, "h"], [None, None]], [[None, "h"], None, None])


def _reference(x: Tensor, experts: Tensor, num_experts: int) -> _Outputs:
    ordered, order = experts.flatten().long().sort(stable=True)
    offs = torch.searchsorted(ordered, torch.arange(num_experts, device=x.device), right=True)
    return x[order // experts.size(1)], offs.int(), order.argsort().view(experts.shape).int()


def _routing(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """It favours the lower experts."""
    return (torch.rand(shape, generator=generator).square() * _SAMPLE_EXPERTS).long()


def _call(tokens: int, width: int, dtype: torch.dtype, index_dtype: torch.dtype) -> tuple[Any, ...]:
    experts = Operand((tokens, 4), index_dtype, values=_routing)
    return Operand((tokens, width), dtype), experts, _SAMPLE_EXPERTS


def _samples() -> Iterator[tuple[Any, ...]]:
    sizes = [(700, 26), (11, 4500)]
    for size, dtype, index_dtype in product(sizes, FLOATS, checks.INDEX_DTYPES):
        yield _call(*size, dtype, index_dtype)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    tokens = math.prod(layer.batch) * layer.tokens
    return {"moe_permute": _call(tokens, layer.width, layer.dtype, torch.int64)}


def _npu_peers(npu: Any, x: Tensor, experts: Tensor, num_experts: int) -> dict[str, Any]:
    def permute() -> _Outputs:
        rows, index = npu.npu_moe_token_permute(x, experts)
        counts = torch.histc(experts.float(), num_experts, 0, num_experts)  # which it does not give
        return rows, counts.cumsum(0, dtype=torch.int32), index.view(experts.shape)

    return {"npu_moe_token_permute": permute}


define(
    Op(
        "moe_permute(Tensor x, Tensor experts, int num_experts) -> (Tensor, Tensor, Tensor)",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        trained=(1,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`(rows, offs, index)`: each token once for each of its experts, sorted by expert",
        operands="See [experts.md](experts.md)",
        sharded_along="the last axis of `x`",
    )
)
