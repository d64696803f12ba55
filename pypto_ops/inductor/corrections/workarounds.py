"""Turns off the features of Inductor and AOTAutograd whose results differ from eager's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from pypto_ops._torch.compiler import TensorifyState, autograd_config
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import (
    base_of,
    graph_modules,
    memory_order,
    share_memory,
    tensors_of,
    value_of,
)

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
# Inductor's formulas for these cancel or overflow, as `exp(x) - 1` does.
_INEXACT_ON_CPU = (aten.expm1, aten.atanh, aten.acosh)
_STEP_FUNCTIONS = (
    "floor",
    "ceil",
    "round",
    "trunc",
    "frac",
    "floordiv",
    "floor_divide",
    "mod",
    "remainder",
)


@contextlib.contextmanager
def for_autograd(module: GraphModule) -> Iterator[None]:
    # A backward pass that overwrites what was saved for it refuses `retain_graph`.
    settings = {"donated_buffer": False}
    if any(isinstance(value_of(node), torch.SymFloat) for node in module.graph.nodes):
        # The graph may specialize a float, but the cache neither keys on it nor guards it.
        settings["enable_autograd_cache"] = False
    with autograd_config.patch(settings):
        yield
    # Otherwise a float that this graph specialized would be specialized in every later one.
    TensorifyState.clear()


def inductor_settings(module: GraphModule) -> dict[str, Any]:
    settings = {
        # Inductor's attention rewrite is wrong when K is permuted straight to [B, H, D, S].
        "pattern_matcher": False,
        # Constant folding replaces `x * 0` by 0, and `x * ones` by x itself.
        "joint_graph_constant_folding": False,
        # Inductor's own generator draws other numbers from the same seed.
        "fallback_random": True,
    }
    if shows_rounding(module):
        settings["emulate_precision_casts"] = True  # otherwise Inductor skips the rounding
    return settings


def shows_rounding(module: GraphModule) -> bool:
    """Whether a result would change much if a value were not rounded to 16 bits."""
    nodes = (node for part in graph_modules(module) for node in part.graph.nodes)
    return any(_rounds_and_widens(node) or _magnifies_rounding(node) for node in nodes)


def _magnifies_rounding(node: Node) -> bool:
    """Whether the node is a step function of a 16-bit value that the graph computes."""
    computed = (
        x for arg in node.all_input_nodes if arg.op != "placeholder" for x in tensors_of(arg)
    )
    is_step = calls.name_of(node) in _STEP_FUNCTIONS or any(
        not x.is_floating_point() for x in tensors_of(node)
    )
    return is_step and any(x.dtype in _HALVES for x in computed)


def _rounds_and_widens(node: Node) -> bool:
    if calls.name_of(node) in ("copy", "setitem", "index_put", "index_copy"):
        operands = (x for arg in node.all_input_nodes for x in tensors_of(arg))
        dtypes = [x.dtype for x in operands if x.is_floating_point()]
        return len(set(dtypes)) > 1 and dtypes[0] in _HALVES
    if not calls.is_cast(node) or value_of(node).dtype in (
        torch.float32,
        value_of(node.args[0]).dtype,
    ):
        return False
    return _is_widened(node)


def _is_widened(node: Node) -> bool:
    return any(
        _is_widened(user)
        if share_memory(user, node)
        else any(x.dtype != value_of(node).dtype for x in tensors_of(user))
        for user in node.users
    )


def fall_back_to_aten(graph: Graph) -> None:
    for node in graph.nodes:
        if any(_is_lowered_wrongly(node, result) for result in tensors_of(node)):
            node.meta["should_fallback"] = True


def _is_lowered_wrongly(node: Node, result: torch.Tensor) -> bool:
    op = getattr(node.target, "overloadpacket", None)
    if op is aten.remainder or node.kwargs.get("rounding_mode") == "floor":
        return result.is_floating_point()  # the quotient is rounded first, so `1 // 0.1` is 10
    return result.is_cpu and op in _INEXACT_ON_CPU


def keep_strides(graph: Graph) -> None:
    """Fixes the strides of the base of each result that is a non-dense view.

    Inductor is otherwise free to choose the base's layout, which would change the view's strides.
    """
    for result in graph.output_node().all_input_nodes:
        if calls.is_plain(result) and memory_order(value_of(result)) is None:
            base = base_of(result)
            if base is not result and base.op == "call_function" and calls.is_plain(base):
                base.meta["inductor_realize_to_strides"] = True
