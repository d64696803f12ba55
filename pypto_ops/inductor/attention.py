"""Gives SDPA, and attention that is written out by hand, to `torch.ops.pypto.attention`.

That happens before autograd, so the op's own backward pass comes with it. What is hidden then,
inside `nn.MultiheadAttention` or a DTensor, is taken later, as ATen's flash ops.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pypto_ops.inductor import calls, masks
from pypto_ops.inductor.calls import name_of
from pypto_ops.inductor.nodes import (
    Inserter,
    Unfusable,
    argument,
    erase_unused,
    known_equal,
    value_of,
)
from pypto_ops.ops.attention import MAX_HEAD_SIZE

aten, pypto = torch.ops.aten, torch.ops.pypto
FLASH_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_SDPA = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


def claim_sdpa(node: Node) -> list[Node]:
    q, k, v, mask, dropout, is_causal, scale = (argument(node, *x) for x in enumerate(_SDPA))
    calls.check_operands(q, k, v, node)
    _check_dropout(dropout)
    _check_shapes(*(value_of(x).shape for x in (q, k, v)))
    if mask is not None and not calls.is_plain(mask):
        raise Unfusable(f"{mask} is a tensor subclass")
    insert = Inserter(node)
    _replace(node, _attend(insert, node, q, k, v, mask, is_causal or False, scale), insert)
    erase_unused([node])
    return [node]


def claim_written_out(softmax: Node) -> list[Node] | None:
    """matmul, scales and masks, softmax, matmul. None if the softmax is not between products."""
    before, after = _trace_scores(argument(softmax, 0, "input")), _trace_weights(softmax)
    if not before or not after:
        return None
    first, last, chain = before[0], after[-1], [*before, softmax, *after]
    (q, k_transposed), v = first.args, last.args[1]
    calls.check_operands(q, k_transposed, v, *chain)  # type: ignore[arg-type]
    if not calls.is_last_axis(argument(softmax, 1, "dim"), softmax):
        raise Unfusable("its softmax is not over the keys")
    for node in chain[:-1]:
        if calls.only_user(node) is None:
            raise Unfusable(f"{node} is also used elsewhere, so it must be stored")
        if not known_equal(value_of(node).shape, value_of(first).shape):
            raise Unfusable(f"{node} broadcasts the scores")
        if name_of(node) == "dropout" and not calls.is_inactive_dropout(node):
            _check_dropout(argument(node, 1, "p", 0.5))
    if value_of(first).dtype != value_of(last).dtype:
        raise Unfusable("its two products differ in dtype")
    shape = value_of(k_transposed).shape
    _check_shapes(value_of(q).shape, (*shape[:-2], *shape[:-3:-1]), value_of(v).shape)
    steps = [_read_step(node, source) for source, node in itertools.pairwise(before)]
    _check_steps(steps)
    calls.check_nothing_changes(chain)

    insert = Inserter(last)
    q, mask, scale = _fold_steps(insert, q, steps)
    k = insert(aten.transpose.int, k_transposed, -1, -2)
    result = _attend(insert, last, q, k, v, mask, False, scale)
    _replace(last, result, insert)
    erase_unused(chain)
    return chain


def claim_flash(node: Node) -> list[Node]:
    """ATen's forward or backward op. Either pair's logsumexp suits the other's backward."""
    count = 3 if node.target is FLASH_FORWARD else 6
    tensors, first = node.args[:count], int(node.target is FLASH_BACKWARD)
    qkv: Any = tensors[first : first + 3]
    calls.check_operands(*qkv)
    _check_dropout(argument(node, count, "dropout_p"))
    _check_shapes(*(value_of(x).shape for x in qkv))
    insert = Inserter(node)
    call = insert(
        pypto._attention_backward.default if first else pypto._attention_forward.default,
        *tensors,
        node.kwargs.get("attn_mask"),
        argument(node, count + 1, "is_causal", False),
        node.kwargs.get("scale"),
    )
    items = list(node.users)
    for item in items:
        new = insert(operator.getitem, call, item.args[1])
        item.replace_all_uses_with(insert.laid_out_like(new, item))
    erase_unused([node, *items])
    return [node]


def _check_dropout(probability: Any) -> None:
    if probability is not None and not guard_or_false(value_of(probability) == 0):
        raise Unfusable("the attention kernel has no dropout")


def _check_shapes(q: Any, k: Any, v: Any) -> None:
    if not 2 <= len(q) == len(k) == len(v) <= 4:
        raise Unfusable("q, k and v must have the same number of axes, from two to four")
    agree = [x == y for x, y in zip(k[:-1], v[:-1], strict=True)]
    agree += [q[0] == k[0]] if len(q) > 2 else []
    agree += [q[1] % k[1] == 0] if len(q) == 4 and guard_or_false(k[1] > 0) else []
    if not all(map(guard_or_false, agree)):
        raise Unfusable("q, k and v broadcast over the batch")
    if not all(guard_or_false(x[-1] <= MAX_HEAD_SIZE) for x in (q, v)):
        raise Unfusable(f"the attention kernel takes heads of at most {MAX_HEAD_SIZE} elements")


def _attend(
    insert: Inserter, old: Node, q: Any, k: Any, v: Any, mask: Any, is_causal: Any, scale: Any
) -> Node:
    """Under autocast, the old node's dtype is not its operands'."""
    mask, is_causal = masks.simplify(mask, is_causal, value_of(q).size(-2), value_of(k).size(-2))
    dtype, missing = value_of(old).dtype, 4 - value_of(old).dim()
    operands = [insert.cast(x, dtype) for x in (q, k, v)]
    if mask is not None and value_of(mask).dtype not in (torch.bool, dtype):
        mask = insert.cast(mask, torch.float32)
    if missing and mask is not None and value_of(mask).dim() == 3:
        mask = insert(aten.unsqueeze.default, mask, 1)
    for _ in range(missing):
        operands = [insert(aten.unsqueeze.default, x, -3) for x in operands]
    result = insert(pypto.attention.default, *operands, mask, is_causal, scale)
    for _ in range(missing):
        result = insert(aten.squeeze.dim, result, -3)
    return result


def _replace(old: Node, new: Node, insert: Inserter) -> None:
    # Our result is contiguous once its heads are swapped back, so then any view of it works.
    suits_users = value_of(old).dim() == 4 and all(map(_swaps_heads_back, old.users))
    result = new if suits_users else insert.laid_out_like(new, old)
    if result is new and value_of(old).requires_grad:
        result = insert(aten.clone.default, new)  # our op saves what the model may overwrite
    old.replace_all_uses_with(result)


def _swaps_heads_back(node: Node) -> bool:
    axes = [x for arg in node.args[1:] for x in (arg if isinstance(arg, list | tuple) else [arg])]
    swaps = {"transpose": ([1, 2], [2, 1]), "permute": ([0, 2, 1, 3],)}
    return axes in swaps.get(name_of(node), ())


def _trace_scores(node: Any, budget: int = 8) -> list[Node]:
    """The nodes from a product to `node`, through casts, scales and masks, if there are such."""
    name = name_of(node)
    if name == "matmul" and len(node.args) == 2:
        return [node]
    positions = {"add": (0, 1), "mul": (0, 1), "where": (1, 2)}.get(name, (0,))
    if budget and (name in ("add", "mul", "div", "masked_fill", "where") or calls.is_cast(node)):
        for source in (node.args[i] for i in positions if i < len(node.args)):
            if chain := _trace_scores(source, budget - 1):
                return [*chain, node]
    return []


def _trace_weights(node: Node) -> list[Node]:
    """The nodes after `node` up to a product that has it on the left. Empty if there is none."""
    for user in node.users:
        if user.args and user.args[0] is node:
            if name_of(user) == "matmul" and len(user.args) == 2:
                return [user]
            if calls.is_cast(user) or name_of(user) in ("dropout", "contiguous"):
                if chain := _trace_weights(user):
                    return [user, *chain]
    return []


def _read_step(node: Node, scores: Node) -> tuple[str, Any]:
    """What `node` does to the scores (mul, div, add, or keep or drop by a mask), and with what."""
    name, others = name_of(node), [arg for arg in node.args if arg is not scores]
    if name == "to":
        return "mul", 1.0
    in_place = value_of(node) is value_of(node.args[0]) and node.args[0] is not scores
    is_simple = not (node.kwargs or in_place) and len(others) == len(node.args) - 1
    if is_simple and name in ("mul", "div") and len(others) == 1:
        factor = value_of(others[0])
        if not isinstance(factor, torch.Tensor) or (factor.dim() == 0 and calls.is_plain(factor)):
            return name, others[0]
    if is_simple and name == "add" and len(others) == 1 and calls.is_plain(others[0]):
        if value_of(others[0]).device == value_of(scores).device:
            return "add", others[0]
    is_function = name == "masked_fill" or node.op == "call_function"  # x.where has another order
    if is_simple and name in ("masked_fill", "where") and is_function and len(others) == 2:
        if calls.is_plain(others[0]) and others[1] == -math.inf:
            return "keep" if name == "where" and node.args[1] is scores else "drop", others[0]
    raise Unfusable(f"{node} is not a scale, an added mask or a fill with minus infinity")


def _check_steps(steps: list[tuple[str, Any]]) -> None:
    is_masked = False
    for kind, operand in steps:
        is_masked |= kind not in ("mul", "div")
        is_positive = isinstance(operand, int | float) and operand > 0
        if kind in ("mul", "div") and not is_positive and (is_masked or operand == 0):
            raise Unfusable(f"its masked scores are scaled by {operand}")


def _fold_steps(insert: Inserter, q: Any, steps: list[tuple[str, Any]]) -> tuple[Node, Any, float]:
    """The queries, mask and scale that have the steps' effect."""
    scale, bias, keep = 1.0, None, None
    for kind, operand in steps:
        if kind == "add":
            operand = insert.cast(operand, torch.float32) if bias is not None else operand
            is_bool = value_of(operand).dtype is torch.bool  # added, it counts as 0 and 1
            operand = insert.cast(operand, torch.float32) if is_bool else operand
            bias = operand if bias is None else insert(aten.add.Tensor, bias, operand)
        elif kind in ("keep", "drop"):
            kept = operand if kind == "keep" else insert(aten.logical_not.default, operand)
            keep = kept if keep is None else insert(aten.logical_and.default, keep, kept)
        elif isinstance(operand, Node):  # known only at run time
            q = insert(getattr(aten, kind).Tensor, q, operand)
        elif operand != 1:
            factor = operand if kind == "mul" else 1 / operand
            scale *= factor
            bias = None if bias is None else insert(aten.mul.Tensor, bias, factor)
    if bias is not None and keep is not None:
        return q, insert(aten.where.ScalarOther, keep, bias, -math.inf), scale
    return q, keep if bias is None else bias, scale
