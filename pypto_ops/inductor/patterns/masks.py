"""Constant-folds an attention mask that a graph makes from constants alone.

Models often build a causal mask or a sliding window by hand. Passing the band that it shows
instead lets the kernel skip the masked blocks.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pypto_ops._torch import tree_leaves, unset_fake_temporarily
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import Inserter, is_one, known_equal, value_of

aten = torch.ops.aten
_MAX_BYTES = 128 << 20  # for each tensor from which the mask is computed
# These ops' results are exact, and depend on their arguments alone.
_PURE_CALLS = {
    *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu"),
    *("getitem", "unsqueeze", "expand", "view", "reshape", "to", "bool"),
    *("add", "sub", "diff", "abs", "cumsum", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "invert", "logical_not", "where", "masked_fill"),
}
_MAX_SHOWN = 2 / 3  # a window that shows more skips too little to pay for restoring its NaNs
_META_KEY = "pypto_mask"


class Band(NamedTuple):
    """The keys that each query sees, as attention's kernel takes them. -1 is no bound."""

    is_causal: bool = False
    left: int = -1
    right: int = -1


def hides_nothing(mask: Node) -> bool:
    return _cached_band_of(mask) == Band()


def band_of(mask: Node, queries: Any, keys: Any) -> Band | None:
    """The band that the mask shows, if it is one and is worth skipping blocks for."""
    is_whole = known_equal(value_of(mask).shape[-2:], (queries, keys))
    return _cached_band_of(mask) if is_whole else None


def restore_masked_nans(
    insert: Inserter, out: Node, qkv: list[Node], band: Band, added: bool
) -> Node:
    """Adds to `out`, which was computed in a band, the NaNs that the mask would give.

    The kernel never reads keys and values outside the band, but attention with a mask does. It
    gives NaN where a weight of 0 multiplies a value that is not finite. If the mask was `added`, it
    also gives NaN where minus infinity is added to a score of NaN or infinity.
    """
    q, k, v = qkv
    queries, keys = value_of(q).size(2), value_of(k).size(2)

    def per_query_head(x: Node) -> Node:
        group = value_of(q).size(1) // value_of(k).size(1)
        return x if is_one(group) else insert(aten.repeat_interleave.self_int, x, group, 1)

    def positions(first: int, count: int) -> Node:
        options = {"dtype": torch.float32, "device": value_of(q).device}
        line = insert(aten.arange.start, first, first + count, **options)
        return insert(aten.unsqueeze.default, line, 1)

    is_finite = insert(aten.lt.Scalar, insert(aten.abs.default, v), math.inf)

    def bad_position(end: Any, otherwise: float) -> Node:
        found = insert(aten.where.ScalarSelf, is_finite, otherwise, positions(0, keys))
        return per_query_head(insert(end, found, [2], True))

    checks = []
    if band.is_causal or band.right >= 0:
        last_seen = positions(0 if band.is_causal else keys - queries + band.right, queries)
        checks.append(insert(aten.ge.Tensor, last_seen, bad_position(aten.amax.default, -math.inf)))
    if band.left >= 0:
        first_seen = positions(keys - queries - band.left, queries)
        checks.append(insert(aten.le.Tensor, first_seen, bad_position(aten.amin.default, math.inf)))
    if added:
        # Each term of a score is largest with the largest key, or with the smallest.
        ends = [insert(end, k, [2], True) for end in (aten.amax.default, aten.amin.default)]
        ends = [per_query_head(insert.cast(end, torch.float32)) for end in ends]
        terms = insert(aten.maximum.default, *(insert(aten.mul.Tensor, q, end) for end in ends))
        checks.append(insert(aten.lt.Scalar, insert(aten.amax.default, terms, [3], True), math.inf))
    is_clean = functools.reduce(functools.partial(insert, aten.logical_and.default), checks)
    return insert(aten.where.ScalarOther, is_clean, out, math.nan)


def _cached_band_of(mask: Node) -> Band | None:
    if _META_KEY not in mask.meta:
        mask.meta[_META_KEY] = _evaluate_band(mask)
    return mask.meta[_META_KEY]


def _evaluate_band(mask: Node) -> Band | None:
    sources = _constant_sources(mask)
    if not sources or not _are_never_mutated(sources):
        return None
    with unset_fake_temporarily(), torch.device("cpu"):
        value = _evaluate(sources)
        shown = value if value.dtype is torch.bool else value == 0
        if value.dtype is not torch.bool and not (shown | (value == -math.inf)).all():
            return None
        if shown.all():
            return Band()
        return _fit_band(shown) if shown.dim() >= 2 and shown.any(-1).all() else None


def _fit_band(shown: Tensor) -> Band | None:
    """The last query shows how far the band reaches back, and the first how far it reaches on."""
    queries, keys = shown.shape[-2:]
    first = shown.flatten(0, -2)[:queries]
    lowest, highest = int(first[-1].nonzero().min()) - (queries - 1), int(first[0].nonzero().max())
    if not (shown == torch.ones_like(first).triu(lowest).tril(highest)).all():
        return None
    own = keys - queries  # the key at which the first query stands
    left = -1 if lowest == 1 - queries else own - lowest
    if highest == 0:
        return Band(is_causal=True, left=left)
    if highest < own or int(first.sum()) > _MAX_SHOWN * first.numel():
        return None
    return Band(left=left, right=-1 if highest == keys - 1 else highest - own)


def _constant_sources(mask: Node) -> list[Node]:
    """The nodes that make the mask, in order. Empty unless they are all pure calls."""
    found, pending = set(), [mask]
    while pending:
        node = pending.pop()
        if node in found:
            continue
        if calls.name_of(node) not in _PURE_CALLS or not _is_small_constant(node):
            return []
        found.add(node)
        pending += node.all_input_nodes
    return sorted(found)


def _is_small_constant(node: Node) -> bool:
    # A string may name a device.
    has_strings = any(isinstance(x, str) for x in tree_leaves((node.args, node.kwargs)))
    if has_strings or not calls.is_plain(node) or value_of(node).requires_grad:
        return False
    size = value_of(node).numel() * value_of(node).element_size()
    return type(size) is int and size <= _MAX_BYTES


def _are_never_mutated(sources: list[Node]) -> bool:
    """Whether nothing in the graph can change these tensors, through a view or otherwise."""
    users = calls.users_of_memory(*sources)
    return not any(x.op != "output" and calls.may_have_effects(x) for x in users)


def _evaluate(sources: list[Node]) -> Tensor:
    values: dict[Node, Tensor] = {}

    def on_cpu(x: Any) -> Any:
        if isinstance(x, torch.device):
            return torch.device("cpu")
        return values[x] if isinstance(x, Node) else x

    last_readers = {source: node for node in sources for source in node.all_input_nodes}
    for node in sources:
        args: Any = map_aggregate(node.args, on_cpu)
        kwargs: Any = map_aggregate(node.kwargs, on_cpu)
        values[node] = calls.function_of(node)(*args, **kwargs)
        for source in node.all_input_nodes:
            if last_readers[source] is node:
                del values[source]
    return values[sources[-1]]
