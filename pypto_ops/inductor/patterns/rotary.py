"""Gives rotary embeddings to `torch.ops.pypto.rope`, where a generated kernel would not do as well.

A generated kernel cannot load every other element, as the form that rotates pairs needs. It takes
the form that rotates halves, but transfers each half by itself, and short runs are slow.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops.analysis import costs
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    Unfusable,
    argument,
    erase_unused,
    hint_of,
    known_equal,
    value_of,
)
from pypto_ops.inductor.patterns import layouts
from pypto_ops.ops.rope import WHOLE_HEADS

pypto = torch.ops.pypto


def claim_interleaved(stack: Node) -> list[Node] | None:
    """Claims `x * cos + stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin`."""
    rotation = _find_pairs(stack)
    return _claim(rotation, interleaved=True) if rotation else None


def claim_halves(cat: Node) -> list[Node] | None:
    """Claims `x * cos + cat([-x[..., h:], x[..., :h]], -1) * sin`, if x is large."""
    rotation = _find_halves(cat)
    return _claim(rotation, interleaved=False) if rotation and _gains_by_whole_rows(cat) else None


def _gains_by_whole_rows(node: Node) -> bool:
    """Whether the op saves, by the cost model, more than the launch that it adds."""
    x = value_of(node)
    if has_free_unbacked_symbols(x) or hint_of(x.size(-1)) not in WHOLE_HEADS:
        return False
    # Jobs read x twice and write it once, in halves. The op reads and writes it once.
    passes = 3 * max(1, costs.SHORTEST_RUN / (hint_of(x.size(-1)) // 2 * x.itemsize)) - 2
    saved = passes * hint_of(x.numel()) * x.itemsize / costs.DEFAULT_CHIP.hbm_bytes_per_cycle
    return saved > costs.LAUNCH


def _claim(rotation: list[Node], interleaved: bool) -> list[Node] | None:
    x: Any = rotation[0].args[0]
    turned: Any = calls.only_user(rotation[-1])
    total: Any = turned and calls.only_user(turned)
    kept = calls.operand_beside("add", total, turned)
    cos, sin = (
        calls.operand_beside("mul", kept, x),
        calls.operand_beside("mul", turned, rotation[-1]),
    )
    if not (calls.is_plain(cos) and calls.is_plain(sin)):
        return None
    nodes = sorted([*rotation, turned, kept, total])
    calls.check_operands(x, cos, sin, *nodes)
    for node in nodes[:-1]:
        if calls.only_user(node) is None:
            raise Unfusable(f"{node} is also used elsewhere, so it must be stored")
    shape = value_of(x).shape
    covers_rows = all(known_equal(value_of(table).shape[-1:], shape[-1:]) for table in (cos, sin))
    if not (covers_rows and known_equal(value_of(total).shape, shape)):
        raise Unfusable("cos and sin must each have a whole row, and must not broadcast x")
    if value_of(total).requires_grad and any(value_of(x).requires_grad for x in (cos, sin)):
        raise Unfusable("in the op's gradients of cos and sin, a NaN of x reaches its partner too")
    calls.check_nothing_changes(nodes)

    # The kernel computes in fp32, so casts to that and back are its own.
    cast = calls.only_user(total)
    if cast and calls.is_cast(cast) and calls.widens(x):
        source, around = x.args[0], [x, *nodes, cast]
        dtypes = (value_of(operand).dtype for operand in (source, cos, sin))
        if functools.reduce(torch.promote_types, dtypes) == value_of(cast).dtype:
            x, nodes = (x, nodes) if calls.first_effect(around) else (source, around)
    calls.check_result(nodes[-1])
    calls.check_saved(nodes[-1], x, cos, sin)
    insert = Inserter(nodes[-1])
    rope = functools.partial(insert, pypto.rope.default, interleaved=interleaved)
    nodes[-1].replace_all_uses_with(layouts.call_on_rows(insert, rope, nodes[-1], x, cos, sin))
    erase_unused(nodes)
    return nodes


def _find_halves(cat: Node) -> list[Node]:
    """The nodes from a slice of x to the rotated x. Empty if they are not there."""
    parts = argument(cat, 0, "tensors")
    if not isinstance(parts, list | tuple) or len(parts) != 2 or not calls.is_plain(cat):
        return []
    negated, low = parts
    if name_of(negated) != "neg" or not negated.args or calls.is_in_place(negated):
        return []
    high, slices = negated.args[0], [calls.last_axis_slice(x) for x in (low, negated.args[0])]
    if None in slices or low.args[0] is not high.args[0]:
        return []
    bounds: Any = [value_of(bound) for x in slices for bound in x or ()]
    size = value_of(low.args[0]).size(-1)
    bounds[4] = size if bounds[4] is None else bounds[4]
    is_halved = bounds[1] is not None and known_equal(
        [*bounds, 2 * bounds[1]], [0, bounds[1], 1, bounds[1], size, 1, size]
    )
    is_last = calls.is_last_axis(argument(cat, 1, "dim", 0), cat)
    return [low, high, negated, cat] if is_halved and is_last else []


def _find_pairs(stack: Node) -> list[Node]:
    """As `_find_halves`."""
    parts, merged = argument(stack, 0, "tensors"), calls.only_user(stack)
    if len(parts) != 2 or not calls.is_last_axis(argument(stack, 1, "dim"), stack):
        return []
    negated, even = parts
    if name_of(negated) != "neg" or not negated.args or calls.is_in_place(negated):
        return []
    odd = negated.args[0]
    if [calls.last_axis_slice(x) for x in (even, odd)] != [(0, None, 2), (1, None, 2)]:
        return []
    if merged is None or name_of(merged) not in ("flatten", "reshape", "view"):
        return []
    x, result = value_of(even.args[0]), value_of(merged)
    is_whole = known_equal(result.shape, x.shape) and result.dtype == x.dtype
    return [even, odd, negated, stack, merged] if is_whole and even.args[0] is odd.args[0] else []
