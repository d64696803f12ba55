"""Constant-folds an attention mask that a graph makes from constants alone.

Models often build a causal mask by hand. Passing `is_causal` instead lets the kernel skip the
masked blocks.
"""

from __future__ import annotations

import math
from typing import Any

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
    *("add", "sub", "diff", "cumsum", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "invert", "logical_not", "where", "masked_fill"),
}
_META_KEY = "pypto_mask"


def hides_nothing(mask: Node) -> bool:
    return _cached_pattern_of(mask) == "open"


def is_causal(mask: Node, queries: Any, keys: Any) -> bool:
    return _cached_pattern_of(mask) == "causal" and known_equal(
        value_of(mask).shape[-2:], (queries, keys)
    )


def restore_masked_nans(
    insert: Inserter, out: Node, q: Node, k: Node, v: Node, added: bool
) -> Node:
    """Adds to `out`, which was computed with `is_causal`, the NaNs that the mask would give.

    `is_causal` never reads masked keys and values, but attention with a mask does. It gives NaN
    where a weight of 0 multiplies a value that is not finite. If the mask was `added`, it also
    gives NaN where minus infinity is added to a score of NaN or infinity.
    """

    def per_query_head(x: Node) -> Node:
        group = value_of(q).size(1) // value_of(k).size(1)
        return x if is_one(group) else insert(aten.repeat_interleave.self_int, x, group, 1)

    def positions(x: Node) -> Node:
        size, device = value_of(x).size(2), value_of(x).device
        line = insert(aten.arange.default, size, dtype=torch.float32, device=device)
        return insert(aten.unsqueeze.default, line, 1)

    is_finite = insert(aten.lt.Scalar, insert(aten.abs.default, v), math.inf)
    bad_positions = insert(aten.where.ScalarSelf, is_finite, 0.0, positions(v))
    last = per_query_head(insert(aten.amax.default, bad_positions, [2], True))
    is_clean = insert(aten.ge.Tensor, positions(q), last)
    if added:
        # Each term of a score is largest with the largest key, or with the smallest.
        ends = [insert(end, k, [2], True) for end in (aten.amax.default, aten.amin.default)]
        ends = [per_query_head(insert.cast(end, torch.float32)) for end in ends]
        terms = insert(aten.maximum.default, *(insert(aten.mul.Tensor, q, end) for end in ends))
        is_bounded = insert(aten.lt.Scalar, insert(aten.amax.default, terms, [3], True), math.inf)
        is_clean = insert(aten.logical_and.default, is_clean, is_bounded)
    return insert(aten.where.ScalarOther, is_clean, out, math.nan)


def _cached_pattern_of(mask: Node) -> str:
    if _META_KEY not in mask.meta:
        mask.meta[_META_KEY] = _pattern_of(mask)
    return mask.meta[_META_KEY]


def _pattern_of(mask: Node) -> str:
    sources = _constant_sources(mask)
    if not sources or not _are_never_mutated(sources):
        return "unknown"
    with unset_fake_temporarily(), torch.device("cpu"):
        value = _evaluate(sources)
        shown = value if value.dtype is torch.bool else value == 0
        if value.dtype is not torch.bool and not (shown | (value == -math.inf)).all():
            return "unknown"
        if shown.all():
            return "open"
        is_causal = shown.dim() >= 2 and (shown == shown.new_ones(shown.shape[-2:]).tril()).all()
        return "causal" if is_causal else "unknown"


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
