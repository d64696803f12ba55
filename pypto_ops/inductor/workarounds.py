"""Keeps Inductor and AOTAutograd from the places where their results differ from eager's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as autograd_config
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule, Node

from pypto_ops.inductor import calls
from pypto_ops.inductor.nodes import (
    base_of,
    graph_modules,
    memory_order,
    share_memory,
    tensors_of,
    value_of,
)

aten = torch.ops.aten


@contextlib.contextmanager
def for_autograd(module: GraphModule) -> Iterator[None]:
    # A backward pass that overwrites what was saved for it refuses `retain_graph`.
    settings = {"donated_buffer": False}
    if any(isinstance(value_of(node), torch.SymFloat) for node in module.graph.nodes):
        # A float may be built into the graph, but the cache neither keys on it nor guards it.
        settings["enable_autograd_cache"] = False
    with autograd_config.patch(settings):
        yield
    # Or else a float that was built into this graph would be built into every later one.
    TensorifyState.clear()


def inductor_settings(module: GraphModule) -> dict[str, Any]:
    settings = {
        # Its attention rewrite is wrong when K is permuted straight to [B, H, D, S].
        "pattern_matcher": False,
        # It takes `x * 0` for 0, and `x * ones` for x itself.
        "joint_graph_constant_folding": False,
    }
    if any(_rounds_and_widens(node) for part in graph_modules(module) for node in part.graph.nodes):
        settings["emulate_precision_casts"] = True  # or else such a pair of casts is dropped
    return settings


def _rounds_and_widens(node: Node) -> bool:
    if calls.name_of(node) in ("copy", "setitem", "index_put", "index_copy"):
        operands = (x for arg in node.all_input_nodes for x in tensors_of(arg))
        dtypes = [x.dtype for x in operands if x.is_floating_point()]
        return len(set(dtypes)) > 1 and dtypes[0] in (torch.float16, torch.bfloat16)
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


class _Decompositions(dict[Any, Callable[..., Any]]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles the table into its cache key, and skips the cache if it cannot."""
        return decompositions, ()


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's under its present settings, with those that differ from eager replaced."""
    table = _Decompositions(select_decomp_table())
    table[aten.var_mean.correction] = _var_mean
    # A factor of 0 in a small `addmm` ignores its term, NaNs and all.
    table[aten.addmm.default] = functools.partial(_unless_ignoring, table[aten.addmm.default])
    return table


def _var_mean(
    x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """Inductor's mean is off by its sum's rounding, which a norm magnifies if the spread is small.

    So the mean of what is left is added to it, in the pass that finds the variance.
    """
    if x.is_complex() or not x.dim() or correction != 0:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = dim or list(range(x.dim()))
    estimate = wide.mean(axes, keepdim=True)
    centered = wide - estimate
    rest = centered.mean(axes, keepdim=True)
    variance = ((centered * centered).mean(axes, keepdim=True) - rest * rest).clamp_min(0)
    results = (variance.to(x.dtype), (estimate + rest).to(x.dtype))
    return results if keepdim else tuple(y.squeeze(axes) for y in results)


def _unless_ignoring(decompose: Callable[..., Any], *args: Any, **factors: Any) -> Any:
    return NotImplemented if 0 in factors.values() else decompose(*args, **factors)


def keep_strides(graph: Graph) -> None:
    """Inductor lays out what a result is a view of as it likes, and that shows if it has gaps."""
    for result in graph.output_node().all_input_nodes:
        if calls.is_plain(result) and memory_order(value_of(result)) is None:
            base = base_of(result)
            if base is not result and base.op == "call_function" and calls.is_plain(base):
                base.meta["inductor_realize_to_strides"] = True
