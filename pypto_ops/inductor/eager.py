"""Finds the graphs that only eager PyTorch runs rightly, or rightly refuses."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops._torch import _enter_autocast, tree_map, unset_fake_temporarily
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import (
    DEVICES,
    base_of,
    graph_modules,
    may_be_written,
    memory_order,
    share_memory,
    tensors_of,
    value_of,
)

# Their real kernels check dtypes, shapes or the range of a scalar, and their fake ones may not.
_CHECKED = {
    *("matmul", "mv", "linear", "addmm", "addmv", "addbmm", "baddbmm"),
    *("add", "sub", "rsub", "neg", "abs", "pow", "addcmul", "addcdiv", "relu", "gelu", "silu"),
    *("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "softmax", "layer_norm"),
}
_COPY_IF_NEEDED = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
_BROADCASTS = ("expand", "expand_as", "broadcast_to", "broadcast_tensors")


class Obstacle(NamedTuple):
    node: Node
    reason: str


@dataclass
class _Tiny:
    """Stands for a tensor in a trial call."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device


def find_obstacle(module: GraphModule) -> Obstacle | None:
    tried: set[str] = set()
    nodes = [node for part in graph_modules(module) for node in part.graph.nodes]
    sets_autocast = any(node.target is _enter_autocast for node in nodes)
    for node in nodes:
        for x in tensors_of(node):
            if x.is_neg() or (x.is_conj() and node.op == "placeholder"):
                return Obstacle(node, "its sign is only a flag, which compiled code does not read")
        if calls.is_forward_mode(node):
            # A tangent of zero has no memory, and compiled code would read it all the same.
            return Obstacle(node, "the graph takes a derivative in forward mode")
        if _may_write_to_broadcast(node):
            return Obstacle(node, "it may write through a broadcast")
        if _copies_for_lost_gaps(node):
            return Obstacle(node, "tracing would take this copy for a view")
        call = _tiny_call(node) if calls.name_of(node) in _CHECKED else None
        if call is None or (text := repr((node.target, call))) in tried:
            continue
        tried.add(text)
        error = _refusal(node, call, contextlib.nullcontext())
        if error and sets_autocast:  # then a result in 16 bits shows which dtype it chose
            result = value_of(node)
            dtype = result.dtype if result.element_size() == 2 else torch.bfloat16
            error = _refusal(node, call, torch.autocast(result.device.type, dtype))
        if error:
            return Obstacle(node, f"eager refuses it ({error})")
    return None


def _may_write_to_broadcast(node: Node) -> bool:
    """Eager may refuse that. Tracing accepts it, as `old + (new - old)`, even if no axis grew."""
    view: Any = node.args[0] if node.op.startswith("call") and node.args else None
    if not (calls.is_plain(view) and may_be_written(value_of(view))):
        return False
    if not calls.may_have_effects(node):
        return False
    while calls.name_of(view) not in _BROADCASTS:
        if not (sources := [x for x in view.all_input_nodes if share_memory(x, view)]):
            return False
        view = sources[0]
    return True


def _copies_for_lost_gaps(node: Node) -> bool:
    """A write to an argument is traced as a new tensor, which lacks the argument's gaps."""
    if calls.name_of(node) not in _COPY_IF_NEEDED or not isinstance(source := node.args[0], Node):
        return False
    base = base_of(source)
    if base.op != "placeholder" or not calls.is_plain(base) or share_memory(node, source):
        return False
    return may_be_written(value_of(base)) and memory_order(value_of(base)) is None


def _tiny_call(node: Node) -> Any:
    """The node's args and kwargs, with sizes that are equal wherever the real ones are."""
    tensors = [value_of(x) for x in node.all_input_nodes]
    if not (tensors and all(map(calls.is_plain, [node, *node.all_input_nodes]))):
        return None
    if has_free_unbacked_symbols(tensors) or value_of(node).device.type not in DEVICES:
        return None
    sizes = sorted({0, 1, *(_hint(size) for x in tensors for size in x.shape)})

    def tiny(source: Node) -> Any:
        x = value_of(source)
        return _Tiny([sizes.index(_hint(size)) for size in x.shape], x.dtype, x.device)

    def as_sizes(x: Any) -> Any:
        """The only list that these ops take is `normalized_shape`."""
        is_shape = isinstance(x, list | tuple)
        return [sizes.index(size) if size in sizes else size for size in x] if is_shape else x

    args, kwargs = map_arg(node.args, tiny), map_arg(node.kwargs, tiny)
    return [as_sizes(x) for x in args], {name: as_sizes(x) for name, x in kwargs.items()}


def _hint(size: Any) -> int:
    """A size's present value, with no guard on it."""
    return size if isinstance(size, int) else size.node.hint


def _refusal(node: Node, call: Any, mode: Any) -> Exception | None:
    """A false alarm would cost speed, but change no result."""

    def make(x: Any) -> Any:
        return torch.ones(x.shape, dtype=x.dtype, device=x.device) if isinstance(x, _Tiny) else x

    with unset_fake_temporarily(), mode, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would speak of the wrong sizes
        args, kwargs = tree_map(make, call)
        try:
            calls.function_of(node)(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            return error
    return None
