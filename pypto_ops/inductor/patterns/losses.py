"""Gives cross-entropy to the library's ops, with the cast and the product that come before it."""

from __future__ import annotations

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
    base_of,
    erase_unused,
    is_one,
    known_equal,
    memory_order,
    share_memory,
    specialized,
    value_of,
)
from pypto_ops.kernels.losses.row_parts import MAX_WIDTH

aten, pypto = torch.ops.aten, torch.ops.pypto
_IN_PYTHON = "input target weight size_average ignore_index reduce reduction label_smoothing"
_IN_ATEN = "input target weight reduction ignore_index label_smoothing"
_REDUCTIONS = ("none", "mean", "sum")  # as ATen numbers them
_RESHAPES = ("view", "reshape", "flatten", "contiguous")


def claim_cross_entropy(node: Node) -> list[Node]:
    call = _arguments(node)
    return _replace([node], call["input"], call)


def claim_nll_loss(node: Node) -> list[Node] | None:
    call = _arguments(node)
    log_softmax = call["input"]
    if name_of(log_softmax) != "log_softmax":
        return None
    rank, axis = value_of(log_softmax).dim(), argument(log_softmax, 1, "dim")
    if type(axis) is not int or axis % rank != min(1, rank - 1):
        raise Unfusable("its log_softmax is not over the classes")
    if calls.only_user(log_softmax) is None:
        raise Unfusable(f"{log_softmax} is also used elsewhere, so it must be stored")
    calls.check_operands(log_softmax)
    calls.check_nothing_changes([log_softmax, node])
    return _replace([log_softmax, node], argument(log_softmax, 0, "input"), call)


def _arguments(node: Node) -> dict[str, Any]:
    in_python = getattr(node.target, "__module__", "") == "torch.nn.functional"
    names = (_IN_PYTHON if in_python else _IN_ATEN).split()
    call = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0}
    call |= dict(zip(names, node.args, strict=False)) | node.kwargs
    if type(call["reduction"]) is int:
        call["reduction"] = _REDUCTIONS[call["reduction"]]
    return call


def _check(loss: Node, logits: Node, call: dict[str, Any]) -> None:
    calls.check_operands(logits, loss)
    calls.check_result(loss)
    x, target = value_of(logits), value_of(call["target"])
    if call.get("weight") is not None:
        raise Unfusable("the kernel has no weights for the classes")
    if not calls.is_plain(call["target"]) or target.dtype is not torch.int64:
        raise Unfusable("its targets are not plain int64 class numbers")
    is_deprecated = any(call.get(name) is not None for name in ("size_average", "reduce"))
    if is_deprecated or call["reduction"] not in _REDUCTIONS:
        raise Unfusable("its reduction is given in a deprecated way")
    if x.device.type == "cuda":
        raise Unfusable("on a GPU, the kernel cannot stop at a target that is out of range")
    axis = min(1, x.dim() - 1)
    rows = [size for i, size in enumerate(x.shape) if i != axis]
    fits = len(rows) == target.dim() and target.device == x.device
    if not (fits and all(guard_or_false(a == b) for a, b in zip(rows, target.shape, strict=True))):
        raise Unfusable("it does not have one target for each row")
    if not (guard_or_false(x.numel() > 0) and is_one(x.stride(axis))):
        raise Unfusable("its logits are empty, or a row's logits are not next to one another")


def _replace(nodes: list[Node], logits: Node, call: dict[str, Any]) -> list[Node]:
    loss, target = nodes[-1], call["target"]
    _check(loss, logits, call)
    if not 0 <= (smoothing := float(specialized(call["label_smoothing"]))) <= 1:
        raise Unfusable(f"its labels are smoothed by {smoothing}")
    options = specialized(call["ignore_index"]), call["reduction"], smoothing
    steps = _steps_before(logits, nodes)
    source: Any = steps[0].args[0] if steps else logits
    is_linear = value_of(logits).dim() == 2 and _may_skip_logits(source, [*steps, *nodes])
    operands = source.args[:2] if is_linear else [source]
    calls.check_saved(loss, *operands, target)
    if value_of(loss).requires_grad and not is_linear:
        _return_a_copy(source, loss)

    insert = Inserter(loss)
    x, *weight = (insert.cast(x, value_of(source).dtype) for x in operands)
    if value_of(logits).dim() > 2:
        x = insert(aten.movedim.int, x, 1, -1)
    elif steps:
        x = insert(aten.flatten.using_ints, x, 0, -2)
    op = pypto.linear_cross_entropy if is_linear else pypto.cross_entropy
    result = insert.cast(insert(op.default, x, *weight, target, *options), value_of(loss).dtype)
    loss.replace_all_uses_with(insert.with_layout_of(result, loss))
    replaced = [*[source] * is_linear, *steps, *nodes]
    erase_unused(replaced)
    return replaced


def _return_a_copy(logits: Node, loss: Node) -> None:
    """Our op saves the logits and eager does not, so the caller may overwrite what it gets."""
    output = loss.graph.output_node()
    returned = [x for x in output.all_input_nodes if share_memory(x, logits)]
    if not returned or base_of(logits).op == "placeholder":
        return
    if len(returned) > 1 or memory_order(value_of(returned[0])) is None:
        raise Unfusable("views of its logits are returned, and may change before the backward pass")
    insert = Inserter(max(returned[0], loss), origin=returned[0])
    copy = insert(aten.clone.default, returned[0])
    output.replace_input_with(returned[0], copy)


def _steps_before(logits: Node, nodes: list[Node]) -> list[Node]:
    """The widening casts, and the reshapes that keep the rows, which lead to a matrix of logits."""
    steps: list[Node] = []
    node: Any = logits
    while value_of(logits).dim() == 2 and (calls.widens(node) or _keeps_rows(node)):
        if calls.first_effect([node, *steps, *nodes]):
            break
        steps.insert(0, node)
        node = node.args[0]
    return steps


def _keeps_rows(node: Any) -> bool:
    if name_of(node) not in _RESHAPES or not (node.args and calls.is_plain(node.args[0])):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    is_alike = before.dtype == after.dtype and known_equal(before.shape[-1:], after.shape[-1:])
    return is_alike and before.dim() >= 2


def _may_skip_logits(source: Node, later: list[Node]) -> bool:
    """Whether the logits are a product that nothing else needs, and that is worth not storing."""
    if name_of(source) != "linear" or len(source.args) < 2 or source.kwargs:
        return False
    x, weight = source.args[:2]
    return (
        argument(source, 2, "bias") is None
        and all(map(calls.is_plain, (x, weight)))
        and value_of(weight).dim() == 2
        and all(calls.only_user(node) for node in (source, *later[:-1]))
        and not calls.first_effect([source, *later])
        and guard_or_false(value_of(weight).size(0) > MAX_WIDTH)  # or one slab holds them all
    )
