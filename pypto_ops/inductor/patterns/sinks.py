"""Reads attention sinks: one more column of scores, whose weight is then cut off."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import argument, known_equal, value_of


class Sinks(NamedTuple):
    scores: Node  # without the column
    logits: Node  # one for each head, as [H, 1, 1] or [1, H, 1, 1]
    weights: Node  # without the column
    nodes: list[Node]  # all that lie between the scores and the weights


def find(softmax: Node) -> Sinks | None:
    """Matches `cat([scores, logits.expand(...)], -1).softmax(-1)[..., :-1]`."""
    joined, shift = _unshifted(argument(softmax, 0, "input"))
    weights: Any = calls.only_user(softmax)
    if name_of(joined) != "cat" or calls.last_axis_slice(weights) != (0, -1, 1):
        return None
    parts = argument(joined, 0, "tensors")
    if len(parts) != 2 or not calls.is_last_axis(argument(joined, 1, "dim"), joined):
        return None
    scores, column = parts
    if name_of(column) != "expand" or value_of(joined).dim() != 4:
        return None
    logits, per_head = column.args[0], [1, value_of(joined).size(1), 1, 1]
    is_per_head = known_equal([1, *value_of(logits).shape][-4:], per_head)
    if not (is_per_head and known_equal(value_of(column).shape[-1:], [1])):
        return None
    inner = [joined, *shift, softmax]
    if any(user not in (*inner, weights) and user.users for x in inner for user in x.users):
        return None
    if any(user.op == "output" for x in inner for user in x.users):
        return None
    return Sinks(scores, logits, weights, [column, *inner])


def _unshifted(node: Any) -> tuple[Any, list[Node]]:
    """`x`, if the node is `x` less its row max, which a softmax ignores. Also that step's nodes."""
    if name_of(node) != "sub" or len(node.args) != 2 or node.kwargs:
        return node, []
    x, row_max = node.args
    is_item = name_of(row_max) == "getitem" and row_max.args[1] == 0
    reduction = row_max.args[0] if is_item else row_max
    if (
        name_of(reduction) == ("max" if is_item else "amax")
        and reduction.args[:1] == (x,)
        and calls.is_last_axis(argument(reduction, 1, "dim"), x)
        and argument(reduction, 2, "keepdim") is True
    ):
        return x, [reduction, row_max, node]
    return node, []
