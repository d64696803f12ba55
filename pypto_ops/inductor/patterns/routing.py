"""Gives the sorting of tokens by expert, and the sum that undoes it, to the library's ops.

This is the form that `transformers` writes around its grouped products:

    sorted_experts, order = logits.topk(k)[1].reshape(-1).sort()
    rows = x[order // k]
    offs = histc(sorted_experts.int(), E, 0, E - 1).cumsum(0, dtype=torch.int32)
    ...
    unsorted = empty_like(results).index_copy_(0, order, results)
    out = (unsorted.view(T, k, H) * weights.unsqueeze(-1)).sum(1)

A sort may put equal keys in any order, so our stable one can stand for it.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    Unfusable,
    argument,
    erase_unused,
    known_equal,
    value_of,
)
from pypto_ops.kernels.experts.permute import MAX_CHOICES, MAX_EXPERTS

aten, pypto = torch.ops.aten, torch.ops.pypto
_RESHAPES = ("view", "reshape", "flatten")


def claim(histc: Node) -> list[Node] | None:
    cast: Any = argument(histc, 0, "input")
    keys = cast.args[0] if name_of(cast) in ("to", "int") else cast
    if not (sort := _call_behind(keys, "sort", 0)) or len(sort.args) != 1:
        return None
    flat: Any = sort.args[0]
    choices: Any = argument(flat, 0, "input") if name_of(flat) in _RESHAPES else None
    if not (topk := _call_behind(choices, "topk", 1)) or not topk.args:
        return None
    is_ascending = not sort.kwargs.get("descending") and value_of(flat).dim() == 1
    if not (is_ascending and _counts_choices(histc, topk)):
        raise Unfusable("it does not count the experts that topk chose")
    if not all(map(calls.is_plain, (topk.args[0], choices, flat))):
        raise Unfusable("its choices are a tensor subclass, or are reshaped in place")
    totals = _find_totals(histc)
    order, gathering, summing = _find_uses_of_order(sort, *value_of(choices).shape)
    x, (results, weights) = gathering[-1].args[0], _operands_of_sum(summing)
    calls.check_operands(x, results, weights, summing[-1])  # type: ignore[arg-type]
    sizes = value_of(histc).numel() <= MAX_EXPERTS, value_of(flat).numel() <= MAX_CHOICES
    if not all(map(guard_or_false, sizes)):
        raise Unfusable(f"the kernels take {MAX_EXPERTS} experts and {MAX_CHOICES} choices")
    if len({value_of(node).device for node in (x, choices, totals)}) > 1:
        raise Unfusable("its steps are on several devices")
    if min(totals, summing[-1]) < gathering[-1]:
        raise Unfusable("its steps are in another order")
    is_recounted = calls.first_change([choices, flat, keys, cast], topk, totals)
    if is_recounted or calls.first_change([order], sort, summing[1]):
        raise Unfusable("its indices are changed in place")
    calls.check_nothing_changes(summing)
    calls.check_result(gathering[-1])
    calls.check_result(summing[-1])
    calls.check_saved(summing[-1], results, weights)

    insert = Inserter(gathering[-1])
    call = insert(pypto.moe_permute.default, x, choices, argument(histc, 1, "bins"))
    rows, offs, index = (insert(operator.getitem, call, i) for i in range(3))
    gathering[-1].replace_all_uses_with(insert.with_layout_of(rows, gathering[-1]))
    totals.replace_all_uses_with(offs)
    insert = Inserter(summing[-1])
    results, weights = _operands_of_sum(summing)  # the results may have been the rows themselves
    out = insert(pypto.moe_unpermute.default, results, index, insert(aten.squeeze.dim, weights, 2))
    summing[-1].replace_all_uses_with(insert.with_layout_of(out, summing[-1]))
    nodes = sorted({sort, keys, cast, histc, totals, order, *gathering, *summing})
    erase_unused(nodes)
    return nodes


def _call_behind(node: Any, name: str, index: int) -> Any:
    """The call of this name, if the node is that result of it."""
    is_item = name_of(node) == "getitem" and node.args[1] == index
    return node.args[0] if is_item and name_of(node.args[0]) == name else None


def _counts_choices(histc: Node, topk: Node) -> bool:
    """Whether there is a bin for each expert. Indices from topk are then all in range."""
    logits: Any = topk.args[0]
    axis = argument(topk, 2, "dim", topk.kwargs.get("axis", -1))
    if value_of(logits).dim() != 2 or not calls.is_last_axis(axis, logits):
        return False
    count = value_of(logits).size(-1)
    bounds = [value_of(argument(histc, *x)) for x in enumerate(("bins", "min", "max"), 1)]
    return (
        value_of(histc).dtype in (torch.int32, torch.int64, torch.float32)
        and None not in bounds
        and all(guard_or_false(a == b) for a, b in zip(bounds, (count, 0, count - 1), strict=True))
    )


def _find_totals(histc: Node) -> Node:
    totals = calls.only_user(histc)
    if totals is None or name_of(totals) != "cumsum" or value_of(totals).dtype is not torch.int32:
        raise Unfusable("its counts are needed otherwise than as running totals in int32")
    return totals


def _find_uses_of_order(sort: Node, tokens: Any, k: Any) -> tuple[Node, list[Node], list[Node]]:
    """The sort's indices, the nodes that gather rows by them, and those that sum the results."""
    orders = [x for x in sort.users if _call_behind(x, "sort", 1)]
    users = {name_of(x): x for order in orders for x in order.users}
    if (
        len(orders) == 1
        and len(orders[0].users) == 2
        and users.keys() == {"floordiv", "index_copy"}
    ):
        gathering = _find_gathering(users["floordiv"], tokens, k)
        summing = _find_summing(users["index_copy"], tokens, k)
        if gathering and summing:
            return orders[0], gathering, summing
    raise Unfusable("its order is needed for more than gathering the rows and summing them again")


def _find_gathering(quotient: Node, tokens: Any, k: Any) -> list[Node]:
    gather: Any = calls.only_user(quotient)
    if name_of(gather) != "getitem" or gather.args[1] is not quotient:
        return []
    divisor, x = value_of(quotient.args[1]), value_of(gather.args[0])
    if not isinstance(divisor, int | torch.SymInt) or x.dim() != 2:
        return []
    return [quotient, gather] if known_equal([divisor, x.size(0)], [k, tokens]) else []


def _find_summing(copy: Any, tokens: Any, k: Any) -> list[Node]:
    """The nodes from the empty tensor to the sum, with any cast back to the dtype of the rows."""
    nodes = [argument(copy, 0, "input"), copy]
    for names in (_RESHAPES, ["mul"], ["sum"]):
        user = calls.only_user(nodes[-1])
        nodes.append(user)
        if name_of(user) not in names:
            return []
    empty, _, view, product, total = nodes
    weights, rows = calls.operand_beside("mul", product, view), value_of(copy)
    fits = (
        name_of(empty) == "empty_like"
        and calls.only_user(empty)
        and len(copy.args) == 4
        and (copy.args[1], rows.dim(), value_of(view).dtype) == (0, 2, rows.dtype)
        and known_equal(value_of(view).shape, (tokens, k, rows.size(1)))
        and calls.is_plain(weights)
        and known_equal(value_of(weights).shape, (tokens, k, 1))
        and argument(total, 1, "dim") in (1, -2)
        and value_of(total).dim() == 2
    )
    nodes += [cast] if calls.is_cast(cast := calls.only_user(total)) else []
    return nodes if fits and value_of(nodes[-1]).dtype == rows.dtype else []


def _operands_of_sum(summing: list[Node]) -> tuple[Any, Any]:
    _, copy, view, product, *_ = summing
    return copy.args[3], calls.operand_beside("mul", product, view)
