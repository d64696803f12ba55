"""Reads what hand-written attention does to `q @ k^T`, as a scale, a soft cap and one mask."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pypto_ops._torch import sym_sqrt
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import Inserter, Unfusable, specialized, value_of

aten = torch.ops.aten
_STEPS = ("add", "mul", "div", "tanh", "masked_fill", "where")
_FP32 = torch.finfo(torch.float32)


class Steps(NamedTuple):
    scale: float | None  # None for 1 / sqrt(head size)
    softcap: float | None
    addends: list[tuple[Node, float]]  # each with the factor that it is later scaled by
    fills: list[tuple[Node, bool]]  # each with whether True keeps a score

    def mask(self, insert: Inserter) -> Node | None:
        """One mask: floats to add to the scaled scores, or bools that are True for those kept."""
        if self.fills:
            masks = [x if keeps else insert(aten.logical_not.default, x) for x, keeps in self.fills]
            return functools.reduce(functools.partial(insert, aten.logical_and.default), masks)
        total = None
        for x, factor in self.addends:
            if factor != 1 or len(self.addends) > 1 or value_of(x).dtype is torch.bool:
                x = insert.cast(x, torch.float32)
            x = x if factor == 1 else insert(aten.mul.Tensor, x, factor)
            total = x if total is None else insert(aten.add.Tensor, total, x)
        return total


def trace(node: Any, budget: int = 10) -> list[Node]:
    """The nodes from a product to `node`, through casts, scales, caps and masks. May be empty."""
    name = name_of(node)
    if name == "matmul" and len(node.args) == 2:
        return [node]
    positions = {"add": (0, 1), "mul": (0, 1), "where": (1, 2)}.get(name, (0,))
    if budget and (name in _STEPS or calls.is_cast(node)):
        for source in (node.args[i] for i in positions if i < len(node.args)):
            if chain := trace(source, budget - 1):
                return [*chain, node]
    return []


def read(chain: list[Node], head_size: Any) -> Steps:
    """Folds the nodes that `trace` found into one scale, a soft cap and a list of masks."""
    steps = [_read_step(node, x) for x, node in itertools.pairwise(chain) if name_of(node) != "to"]
    is_scaled_once = sum(kind in ("mul", "div") for kind, _ in steps) == 1
    is_scaled_once &= all(kind != "tanh" for kind, _ in steps)
    has_default_scale = is_scaled_once and _is_default_scale(*steps[0], head_size)
    scale, addends = 1.0, []
    fills: list[tuple[Node, bool]] = []
    softcap: float | None = None
    for kind, operand in steps[has_default_scale:]:
        if kind == "add":
            addends.append((operand, 1.0))
        elif kind == "tanh":
            if softcap or addends or fills:
                raise Unfusable("the kernel caps its scores once, and before it masks them")
            softcap = 1.0
        elif kind in ("keep", "drop"):
            fills.append((operand, kind == "keep"))
        else:
            # The factor must be a constant. Scaling q instead would round it, or overflow.
            factor = _checked(specialized(operand))
            if factor < 0 and (addends or fills):
                raise Unfusable(f"its masked scores are scaled by {factor}")
            factor = factor if kind == "mul" else 1 / factor
            # The kernel divides by its cap, so a factor after the tanh joins the scale too.
            scale, softcap = _checked(scale * factor), softcap and softcap * factor
            addends = [(x, _checked(earlier * factor)) for x, earlier in addends]
    if addends and fills:
        raise Unfusable("the kernel has one mask, and an added one cannot hide NaN as a fill does")
    if softcap is not None and not 1e-30 < softcap < 1e30:
        raise Unfusable(f"its scores are capped at {softcap}")
    return Steps(None if has_default_scale else scale, softcap, addends, fills)


def _checked(factor: float) -> float:
    if not _FP32.tiny <= abs(factor) <= _FP32.max:
        raise Unfusable(f"its scores are scaled by {factor}")
    return factor


def _is_default_scale(kind: str, operand: Any, head_size: Any) -> bool:
    """Whether the scale is 1 / sqrt of a symbolic head size, which the op computes by itself."""
    factor = value_of(operand)
    if not (isinstance(factor, torch.SymFloat) and isinstance(head_size, torch.SymInt)):
        return False
    roots = [sym_sqrt(head_size), head_size**0.5]
    spellings = roots if kind == "div" else [*(1 / root for root in roots), head_size**-0.5]
    return any(factor.node.expr == x.node.expr for x in spellings)


def _read_step(node: Node, scores: Node) -> tuple[str, Any]:
    """What `node` does to the scores, and with what. A fill is named keep or drop, by its mask."""
    name, others = name_of(node), [arg for arg in node.args if arg is not scores]
    in_place = value_of(node) is value_of(node.args[0]) and node.args[0] is not scores
    is_simple = not (node.kwargs or in_place) and len(others) == len(node.args) - 1
    if is_simple and name == "tanh":
        return name, None
    if is_simple and name in ("mul", "div") and len(others) == 1:
        return name, others[0]
    if is_simple and name == "add" and len(others) == 1 and calls.is_plain(others[0]):
        if value_of(others[0]).device == value_of(scores).device:
            return "add", others[0]
    is_function = name == "masked_fill" or node.op == "call_function"  # x.where has another order
    if is_simple and name in ("masked_fill", "where") and is_function and len(others) == 2:
        if calls.is_plain(others[0]) and others[1] == -math.inf:
            return "keep" if name == "where" and node.args[1] is scores else "drop", others[0]
    raise Unfusable(f"{node} is not a scale, an added mask or a fill with minus infinity")
