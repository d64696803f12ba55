"""Gives SDPA on DTensors to our op, shard by shard, on npu tensors.

After autograd it would be too late, as it is for `nn.MultiheadAttention`.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pypto_ops.generate.spec import FLOAT_NAMES
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import Unfusable, is_contiguous, value_of


def is_on_npu_mesh(node: Any) -> bool:
    """DTensor takes a second to import, and a graph can hold one only once that is done."""
    module, value = sys.modules.get("torch.distributed.tensor"), value_of(node)
    return module is not None and isinstance(value, module.DTensor) and value.device.type == "npu"


def claim(node: Node, q: Node, k: Node, v: Node, mask: Any, is_causal: Any, scale: Any) -> None:
    result = value_of(node)
    if result.dim() != 4 or result.dtype not in FLOAT_NAMES or not is_contiguous(result):
        raise Unfusable("its DTensors must have four axes of fp32, bf16 or fp16")
    if mask is not None and (not is_on_npu_mesh(mask) or value_of(mask).requires_grad):
        raise Unfusable(f"{mask} must be a DTensor that needs no gradient")
    for x in (q, k, v):
        if not is_on_npu_mesh(x) or value_of(x).placements != result.placements:
            raise Unfusable("q, k and v are not sharded alike")
        _check_even_by_batch_or_head(x)
    calls.check_saved(node, q, k, v, mask, node)
    node.target, node.args, node.kwargs = attend_by_shard, (q, k, v, mask, is_causal, scale), {}


def _check_even_by_batch_or_head(node: Node) -> None:
    value, parts = value_of(node), [1, 1]
    for placement, size in zip(value.placements, value.device_mesh.shape, strict=True):
        if placement.is_shard() and placement.dim < 2:
            parts[placement.dim] *= size
        elif not placement.is_replicate():
            raise Unfusable(f"{node} is sharded along another axis than the batch or the heads")
    if not all(guard_or_false(value.size(axis) % parts[axis] == 0) for axis in range(2)):
        raise Unfusable(f"the shards of {node} differ in size")


def attend_by_shard(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any) -> Any:
    shards = [x.to_local() for x in (q, k, v)]
    if mask is not None:
        mask = _shard_like(mask, q)
        if mask.dtype is torch.bool:  # SDPA adds minus infinity, which lets a NaN through
            mask = torch.where(mask, shards[0].new_zeros(()), -math.inf)
    result = torch.ops.pypto.attention(*shards, mask, is_causal, scale)
    result = result.clone(memory_format=torch.contiguous_format)
    return type(q).from_local(result, q.device_mesh, q.placements, run_check=False)


def _shard_like(mask: Any, q: Any) -> Any:
    from torch.distributed.tensor import Replicate

    mask = mask[(None,) * (4 - mask.dim())]
    wanted = [x if x.is_shard() and mask.size(x.dim) != 1 else Replicate() for x in q.placements]
    return mask.redistribute(placements=wanted).to_local()
