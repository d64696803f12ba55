"""Gives SDPA, and attention that is written out by hand, to `torch.ops.pypto.attention`.

That happens before autograd, so the op brings its own backward pass. On a CPU, the attention inside
`nn.MultiheadAttention` or a DTensor is not visible then. It is claimed later, as ATen's flash ops.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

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
from pypto_ops.inductor.patterns import dropout, heads, masks, scores, shards, sinks
from pypto_ops.ops.attention import MAX_HEAD_SIZE
from pypto_ops.planning.attention import Scoring

aten, pypto = torch.ops.aten, torch.ops.pypto
FLASH_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_SDPA = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_FEW_KEYS = 128  # with no more keys, restoring masked NaNs costs all that skipping blocks saves


class _Options(NamedTuple):
    mask: Any
    scoring: Scoring  # whose tensors are nodes, and which has no seed yet
    is_sdpa: bool  # False for attention that is written out by hand


def claim_sdpa(node: Node) -> list[Node]:
    q, k, v, mask, dropout_p, is_causal, scale = (argument(node, *x) for x in enumerate(_SDPA))
    if not (is_sharded := shards.is_on_npu_mesh(node)):
        calls.check_operands(q, k, v, node)
    dropout_p = dropout.probability(dropout_p, value_of(node).device)
    _check_shapes(*(value_of(x).shape for x in (q, k, v)))
    if is_sharded:
        _check_dropout(dropout_p)
        shards.claim(node, q, k, v, mask, is_causal or False, scale)
        return [node]
    if mask is not None and not calls.is_plain(mask):
        raise Unfusable(f"{mask} is a tensor subclass")
    calls.check_result(node)
    calls.check_saved(node, q, k, v, mask, node)
    scoring = Scoring(is_causal or False, scale, dropout_p=dropout_p)
    insert, options = Inserter(node), _Options(mask, scoring, is_sdpa=True)
    _replace(node, _attend(insert, node, [q, k, v], options), insert)
    erase_unused([node])
    return [node]


def claim_written_out(softmax: Node) -> list[Node] | None:
    """Claims a matmul, its scales and masks, a softmax and a matmul. None if that is not there."""
    sink = sinks.find(softmax)
    before = scores.trace(sink.scores if sink else argument(softmax, 0, "input"))
    weights = sink.weights if sink else softmax
    if not before or not (after := _trace_weights(weights)):
        return None
    first, last, line = before[0], after[-1], [*before, weights, *after]
    chain = sorted({*line, *(sink.nodes if sink else ())})
    operands: list[Any] = [*first.args, last.args[1]]
    q, k_transposed, v = operands
    calls.check_operands(*operands, softmax, *line)
    if not calls.is_last_axis(argument(softmax, 1, "dim"), softmax):
        raise Unfusable("its softmax is not over the keys")
    for node in line[:-1]:
        if calls.only_user(node) is None:
            raise Unfusable(f"{node} is also used elsewhere, so it must be stored")
        if not known_equal(value_of(node).shape, value_of(first).shape):
            raise Unfusable(f"{node} broadcasts the scores")
        if value_of(node).dtype not in (value_of(first).dtype, torch.float32):
            raise Unfusable(f"{node} rounds to {value_of(node).dtype}, which the kernel would not")
    dropout_p = _dropout_in(after)
    if value_of(first).dtype != value_of(last).dtype:
        raise Unfusable("its two products differ in dtype")
    shape = value_of(k_transposed).shape
    _check_shapes(value_of(q).shape, (*shape[:-2], *shape[:-3:-1]), value_of(v).shape)
    calls.check_nothing_changes(chain)
    calls.check_result(last)
    steps = scores.read(before, shape[-2])
    logits: Any = sink and sink.logits
    calls.check_operands(*[logits] * bool(sink))
    calls.check_saved(
        last, q, k_transposed, v, logits, *(x for x, _ in steps.addends + steps.fills)
    )

    insert = Inserter(last)
    logits = logits and insert.cast(insert(aten.flatten.using_ints, logits), torch.float32)
    scoring = Scoring(False, steps.scale, softcap=steps.softcap, sinks=logits, dropout_p=dropout_p)
    options = _Options(steps.mask(insert), scoring, is_sdpa=False)
    k = heads.transposed(insert, k_transposed)
    _replace(last, _attend(insert, last, [q, k, v], options), insert)
    erase_unused(chain)
    return chain


def claim_flash(node: Node) -> list[Node]:
    """Claims ATen's forward or backward op. Our logsumexp and ATen's are interchangeable."""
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
        item.replace_all_uses_with(insert.with_layout_of(new, item))
    erase_unused([node, *items])
    return [node]


def _dropout_in(nodes: list[Node]) -> float:
    active = [x for x in nodes if name_of(x) == "dropout" and not calls.is_inactive_dropout(x)]
    if len(active) > 1:
        raise Unfusable("it has dropout twice")
    return sum(dropout.probability(argument(x, 1, "p", 0.5), value_of(x).device) for x in active)


def _check_dropout(probability: Any) -> None:
    if probability is not None and not guard_or_false(value_of(probability) == 0):
        raise Unfusable("the kernel's dropout would not drop what eager's does")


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


def _attend(insert: Inserter, old: Node, qkv: list[Any], options: _Options) -> Node:
    """Under autocast, the old node's dtype is not its operands'."""
    mask, scoring, is_sdpa = options
    dtype, missing = value_of(old).dtype, 4 - value_of(old).dim()
    q, k, v = (insert.cast(x, dtype) for x in (qkv[0], *heads.unrepeated(insert, old, *qkv[1:])))
    for _ in range(missing):
        q, k, v = (insert(aten.unsqueeze.default, x, -3) for x in (q, k, v))
    is_added = mask is not None and (is_sdpa or value_of(mask).dtype is not torch.bool)
    band = _band_for_mask(old, q, k, options)
    if mask is None or band or masks.hides_nothing(mask):
        mask, scoring = None, scoring._replace(**band._asdict()) if band else scoring
    else:
        if is_added and value_of(mask).dtype is torch.bool:
            # SDPA adds minus infinity, which unlike a fill lets a NaN through.
            zero = insert(aten.full.default, [], 0, dtype=dtype, device=value_of(mask).device)
            mask = insert(aten.where.ScalarOther, mask, zero, -math.inf)
        elif is_added and value_of(mask).dtype != dtype:
            mask = insert.cast(mask, torch.float32)
        if missing and value_of(mask).dim() == 3:
            mask = insert(aten.unsqueeze.default, mask, 1)
    result = _call(insert, [q, k, v], _Options(mask, scoring, is_sdpa))
    if band:
        result = masks.restore_masked_nans(insert, result, [q, k, v], band, is_added)
    for _ in range(missing):
        result = insert(aten.squeeze.dim, result, -3)
    return result


def _call(insert: Inserter, qkv: list[Node], options: _Options) -> Node:
    mask, scoring, is_sdpa = options
    if scoring.dropout_p and is_sdpa:
        return insert(dropout.sdpa, *qkv, mask, *scoring[:2], scoring.dropout_p)
    if scoring.dropout_p:
        seed: Any = insert(dropout.draw_seed, value_of(qkv[0]).device)
        scoring = scoring._replace(seed=seed)
    if not scoring.is_plain:
        pair = insert(pypto._general_attention_forward.default, *qkv, mask, *scoring, not is_sdpa)
    elif is_sdpa:
        return insert(pypto.attention.default, *qkv, mask, scoring.is_causal, scoring.scale)
    else:  # autocast would round the public op's mask, as it does SDPA's
        pair = insert(pypto._attention_forward.default, *qkv, mask, *scoring[:2], True)
    return insert(operator.getitem, pair, 0)


def _band_for_mask(old: Node, q: Node, k: Node, options: _Options) -> masks.Band | None:
    """The band that can stand for the mask. NaNs are restored only in the forward pass."""
    mask, scoring, _ = options
    queries, keys = value_of(q).size(2), value_of(k).size(2)
    may_skip = (
        mask is not None
        and not (scoring.is_causal or scoring.softcap or scoring.dropout_p)
        and not value_of(old).requires_grad
        and all(type(size) is int for size in (value_of(q).size(1), value_of(k).size(1)))
        and type(queries) is type(keys) is int
        and keys > _FEW_KEYS
        and guard_or_false(value_of(k).numel() > 0)
        and (scoring.scale is None or (isinstance(scoring.scale, float) and scoring.scale > 0))
        and not masks.hides_nothing(mask)
    )
    return masks.band_of(mask, queries, keys) if may_skip else None


def _replace(old: Node, new: Node, insert: Inserter) -> None:
    copy = heads.merging_copy(old)
    # Merged heads are our op's own layout, so the model's copy of them becomes a view.
    result = insert.with_order(new, (0, 2, 1, 3)) if copy else insert.with_layout_of(new, old)
    if result is new and value_of(old).requires_grad and calls.may_be_overwritten(copy or old):
        result = insert(aten.clone.default, new)  # our op saves its result
    old.replace_all_uses_with(result)


def _trace_weights(node: Node) -> list[Node]:
    """The nodes after `node` up to a product that has it on the left. Empty if there is none."""
    for user in node.users:
        if user.args and user.args[0] is node:
            if name_of(user) == "matmul" and len(user.args) == 2:
                return [user]
            if calls.is_cast(user) or name_of(user) in ("dropout", "contiguous", "clone"):
                if chain := _trace_weights(user):
                    return [user, *chain]
    return []
