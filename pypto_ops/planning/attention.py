"""Checks attention's operands, and plans launches of its kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_ops.kernels.attention import blocks
from pypto_ops.planning import gpu_tiles, strides
from pypto_ops.planning.blocks import cube_blocks
from pypto_ops.runtime.selection import target_for
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.toolchain import uses_amx

MAX_HEAD_SIZE = 256
_WIDTHS = (64, 128, MAX_HEAD_SIZE)
_LARGEST_TILE = 128


@dataclasses.dataclass(frozen=True)
class Plan:
    inputs: tuple[Tensor, Tensor, Tensor, Tensor]  # q, k, v and the mask, as kernels take them
    key: dict[str, int]  # an AttentionKey
    tiling: blocks.AttentionTiling

    def tiles(self, length: int) -> int:
        return -(-length // self.key["Tile"])

    def with_key(self, **fields: int) -> Plan:
        return dataclasses.replace(self, key=self.key | fields)

    def with_tiling(self, **fields: Any) -> Plan:
        return dataclasses.replace(self, tiling=dataclasses.replace(self.tiling, **fields))

    def launch(self, kernel: Any, jobs: int, *args: Any) -> None:
        q = self.inputs[0]
        block_dim = cube_blocks(target_for(q.device.type), jobs)
        kernel[None, block_dim, self.key, {"q": FROM_TORCH[q.dtype]}](
            *self.inputs, *args, self.tiling
        )


def plan_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    grad: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Plan:
    """`out` and its `grad` have dense rows and are not empty, and there is at least one key."""
    if q.size(3) == 0:
        q, k = (x.new_zeros(1).expand(*x.shape[:3], 1) for x in (q, k))
    q, k, v = map(strides.with_dense_rows, (q, k, v))
    batches, heads, queries, head_size = q.shape
    # The kernels do not touch an absent mask, so anything can stand in for it.
    readable, mask_step = (q, 0) if mask is None else _readable_mask(mask, k.size(2))
    tiling = blocks.AttentionTiling(
        batches=batches,
        heads=heads,
        group=heads // k.size(1),
        queries=queries,
        keys=k.size(2),
        head_size=head_size,
        value_size=v.size(3),
        causal=int(is_causal),
        mask_step=mask_step,
        scale=1 / math.sqrt(head_size) if scale is None else scale,
        tiny=torch.finfo(torch.float32).tiny,
        lowest=torch.finfo(torch.float32).min,
        minus_infinity=-math.inf,
        strides=[step for x in (q, k, v, readable, out, grad) for step in _leading_strides(x)],
    )
    width = next(width for width in _WIDTHS if width >= max(head_size, v.size(3)))
    key = {
        "Tile": _LARGEST_TILE if width <= 128 else 64,
        "Width": width,
        "Mask": _mask_kind(mask),
        "Split": 1,
    }
    if gpu_tiles.is_gpu(q):
        key |= {"Tile": gpu_tiles.attention_tile(q, width), "Split": 0}
    elif target_for(q.device.type).name == "cpu" and width <= 128 and _is_short(tiling, q):
        key |= {"Tile": 64, "Split": 0}
    return Plan((q, k, v, readable), key, tiling)


def forward_plans(plan: Plan) -> Iterator[Plan]:
    """One plan. While a GPU is being tuned there are several, and each is to be run as it comes."""
    q, t, key = plan.inputs[0], plan.tiling, plan.key
    if target_for(q.device.type).name == "cpu" and key["Split"]:
        return iter([plan.with_key(Split=blocks.IN_TURN)])
    if not gpu_tiles.is_gpu(q):
        return iter([plan])
    tiles = gpu_tiles.forward_attention_tiles(q, t.keys, key["Width"], key["Mask"], bool(t.causal))
    return (plan.with_key(Tile=tile) for tile in tiles)


def with_heads_as_queries(plan: Plan) -> Plan:
    """For one query per head: heads that share their keys become the rows of one block."""
    t = plan.tiling
    steps = list(t.strides)
    for first in (blocks.Q_STRIDES, blocks.MASK_STRIDES, blocks.OUT_STRIDES):
        steps[first + 1 : first + 3] = steps[first + 1] * t.group, steps[first + 1]
    return plan.with_tiling(
        heads=t.heads // t.group,
        group=1,
        queries=t.group,
        keys=1 if t.causal else t.keys,
        causal=0,
        strides=steps,
    )


def _is_short(t: blocks.AttentionTiling, q: Tensor) -> bool:
    """Whether a CPU gains from small blocks: one holds it all, or a causal mask hides more."""
    if not t.causal:
        return 1 < t.queries <= 64 and t.keys <= 64
    # AMX gains little on a small block's products.
    return t.queries <= (256 if uses_amx(FROM_TORCH[q.dtype]) else 512)


def _mask_kind(mask: Tensor | None) -> int:
    if mask is None:
        return blocks.NO_MASK
    kinds = {torch.bool: blocks.BOOL_MASK, torch.float32: blocks.FP32_MASK}
    return kinds.get(mask.dtype, blocks.NARROW_MASK)


def _readable_mask(mask: Tensor, keys: int) -> tuple[Tensor, int]:
    """The mask with dense rows, and the tiling's `mask_step`."""
    if keys > 1 and (mask.dim() == 0 or mask.size(-1) == 1 or mask.stride(-1) == 0):
        # A transfer cannot repeat an element, so one block's worth of columns is spelled out.
        column = torch.atleast_1d(mask)[..., :1]
        return strides.with_dense_rows(column.expand(*column.shape[:-1], _LARGEST_TILE)), 0
    return (mask if mask.dim() == 0 else strides.with_dense_rows(mask)), 1


def _leading_strides(x: Tensor) -> list[int]:
    """The batch, head and row strides, with 0 where `x` broadcasts."""
    steps = [0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
    return [0, 0, 0, 0, *steps][-4:-1]
