"""Works out, while compiling, an attention mask that a graph makes from constants alone.

Models often spell a causal mask out. As `is_causal`, it lets the kernel skip the hidden blocks.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from pypto_ops.inductor import calls
from pypto_ops.inductor.nodes import known_equal, value_of

_MAX_BYTES = 128 << 20  # of each tensor on the way to the mask
# Their results are exact, and depend on their arguments alone.
_PLAIN_CALLS = {
    *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu"),
    *("getitem", "unsqueeze", "expand", "view", "reshape", "to", "bool"),
    *("add", "sub", "diff", "cumsum", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "invert", "logical_not", "where", "masked_fill"),
}
_VERDICT = "pypto_mask"


def simplify(mask: Node | None, is_causal: Any, queries: Any, keys: Any) -> tuple[Node | None, Any]:
    """A mask and an `is_causal` that have the same effect as these."""
    if mask is None:
        return mask, is_causal
    if _VERDICT not in mask.meta:
        mask.meta[_VERDICT] = _pattern_of(mask)
    if mask.meta[_VERDICT] == "open":
        return None, is_causal
    is_whole = known_equal(value_of(mask).shape[-2:], (queries, keys))
    return (None, True) if mask.meta[_VERDICT] == "causal" and is_whole else (mask, is_causal)


def _pattern_of(mask: Node) -> str:
    sources = _constant_sources(mask)
    if not sources or not _stay_as_made(sources):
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
    """The nodes that make the mask, in order. Empty unless they are all plain calls."""
    found, pending = set(), [mask]
    while pending:
        node = pending.pop()
        if node in found:
            continue
        if calls.name_of(node) not in _PLAIN_CALLS or not _is_small_constant(node):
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


def _stay_as_made(sources: list[Node]) -> bool:
    """Whether nothing in the graph can change these tensors, through a view or otherwise."""
    seen, pending = set(sources), list(sources)
    while pending:
        node = pending.pop()
        for user in node.users:
            if user.op != "output" and calls.may_have_effects(user):
                return False
            if user not in seen and _share_memory(user, node):
                seen.add(user)
                pending.append(user)
    return True


def _share_memory(first: Node, second: Node) -> bool:
    ours, theirs = (
        [x for x in tree_leaves(value_of(node)) if isinstance(x, Tensor)]
        for node in (first, second)
    )
    return any(torch._C._is_alias_of(x, y) for x in ours for y in theirs)  # type: ignore[attr-defined]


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
        target: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        values[node] = target(*args, **kwargs)
        for source in node.all_input_nodes:
            if last_readers[source] is node:
                del values[source]
    return values[sources[-1]]
