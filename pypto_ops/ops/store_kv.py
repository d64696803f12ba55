"""`torch.ops.pypto.store_kv`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.attention.store_kv import StoreKvTiling, store_kv
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.strides import with_dense_rows
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding
from pypto_ops.runtime.plan import Plan


def _outputs(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    checks.require_one_float_dtype("store_kv", k=k, v=v, k_cache=k_cache, v_cache=v_cache)
    checks.require_indices("store_kv", slots=slots)
    if not (
        (k.dim(), v.dim(), k_cache.dim(), v_cache.dim()) == (3, 3, 4, 4)
        and checks.same_shape(slots.shape, k.shape[:1])
        and checks.same_shape(v.shape[:2], k.shape[:2])
        and checks.same_shape(k_cache.shape[2:], k.shape[1:])
        and checks.same_shape(v_cache.shape, (*k_cache.shape[:2], *v.shape[1:]))
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (k, v, k_cache, v_cache, slots))
        raise LaunchError(
            "pypto.store_kv needs k [T, H, D], v [T, H, Dv], k_cache [pages, page_size, H, D], "
            f"v_cache [pages, page_size, H, Dv] and slots [T], got {shapes}"
        )


def _plan(
    plan: Plan, _: None, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> None:
    if k.numel() + v.numel() == 0:
        return
    k, v, k_pages, v_pages = (with_dense_rows(plan, x) for x in (k, v, k_cache, v_cache))
    tiling = StoreKvTiling(
        tokens=k.size(0),
        heads=k.size(1),
        pages=k_cache.size(0),
        page_size=k_cache.size(1),
        slot_bytes=slots.itemsize,
        widths=[k.size(2), v.size(2)],
        strides=[step for x in (k, k_pages, v, v_pages) for step in x.stride()[:-1]],
    )
    policy = policy_for(plan.target)
    block_dim = min(k.size(0), policy.vector_blocks(k.numel() + v.numel()))
    args = k, v, k_pages, v_pages, plan.contiguous(slots), tiling
    plan.launch(store_kv, block_dim, {"Traps": policy.can_trap}, *args)
    for cache, pages in [(k_cache, k_pages), (v_cache, v_pages)]:
        if pages is not cache:
            plan.copy(cache, pages)


def _sharding(*shapes: torch.Size) -> Sharding:
    tokens: Labels = [None, "head", None]
    cache: Labels = [None, *tokens]
    return Sharding([tokens, tokens, cache, cache, [None]], [])


def _reference(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    live, page_size = slots >= 0, k_cache.size(1)
    for tokens, cache in [(k, k_cache), (v, v_cache)]:
        cache[slots[live] // page_size, slots[live] % page_size] = tokens[live]


def _samples() -> Iterator[tuple[Any, ...]]:
    sizes = [(2, 26), (9, 530)]
    for dtype, slot_dtype, (heads, width) in product(FLOATS, checks.INDEX_DTYPES, sizes):
        tokens, cache = Operand((11, heads, width), dtype), Operand((3, 5, heads, width), dtype)
        yield tokens, tokens, cache, cache, Operand((11,), slot_dtype, indexes=15)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    count, page_size = math.prod(layer.batch) * layer.tokens, 16
    pages = count // page_size + 3  # some slots stay as they were
    tokens = layer.operand(count, layer.heads, layer.head_size)
    cache = layer.operand(pages, page_size, layer.heads, layer.head_size)
    slots = Operand((count,), torch.int64, indexes=pages * page_size)
    return {"store_kv": (tokens, tokens, cache, cache, slots)}


def _npu_peers(npu: Any, *args: Tensor) -> dict[str, Any]:
    # Its default mode takes caches in the NZ layout.
    scatter = npu.npu_scatter_pa_kv_cache
    return {"npu_scatter_pa_kv_cache": lambda: scatter(*args, cache_mode="Norm")}


define(
    Op(
        "store_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots) -> ()",
        _outputs,
        _plan,
        sharding=_sharding,
        reference=_reference,
        samples=_samples,
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="writes `k[t]` and `v[t]` to slot `slots[t]` of paged caches, in place",
        operands=(
            "`k` is `[T, H, D]` and its cache is `[pages, page_size, H, D]`, in one dtype. `v` "
            "may have another `D`. `slots` is `[T]`, int32 or int64, and counts rows across the "
            "pages. A negative slot is skipped, and the others must be distinct. A slot past the "
            "end stops the launch, which is a `LaunchError` on `cpu` and `sim`. On a GPU it is "
            "skipped. A cache whose last axis does not have stride 1 costs a copy each way"
        ),
        sharded_along="the heads. The caches are never redistributed, so other axes are an error",
    )
)
