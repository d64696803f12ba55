"""Finds the graphs that must fall back to eager PyTorch.

Compiled code would give a wrong result for them, or would miss an error that eager raises.
"""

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
    hint_of,
    may_be_written,
    memory_order,
    share_memory,
    tensors_of,
    value_of,
)

# These ops' real kernels check dtypes, shapes or a scalar's range, which tracing may not check.
_CHECKED = {
    *("matmul", "mv", "linear", "addmm", "addmv", "addbmm", "baddbmm"),
    *("add", "sub", "rsub", "neg", "abs", "pow", "addcmul", "addcdiv", "relu", "gelu", "silu"),
    *("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "softmax", "layer_norm"),
}
_COPY_IF_NEEDED = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
_BROADCASTS = ("expand", "expand_as", "broadcast_to", "broadcast_tensors")


class Fallback(NamedTuple):
    node: Node
    reason: str


@dataclass
class _SmallTensor:
    """Describes a small tensor that replaces a real one when an op is tried in eager."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device


def find_fallback(module: GraphModule) -> Fallback | None:
    tried: set[str] = set()
    nodes = [node for part in graph_modules(module) for node in part.graph.nodes]
    sets_autocast = any(node.target is _enter_autocast for node in nodes)
    for node in nodes:
        for x in tensors_of(node):
            if x.is_neg() or (x.is_conj() and node.op == "placeholder"):
                return Fallback(node, "its sign is only a flag, which compiled code does not read")
        if calls.is_forward_mode(node):
            # A tangent of zero has no memory, and compiled code would read it all the same.
            return Fallback(node, "the graph takes a derivative in forward mode")
        if _may_write_to_broadcast(node):
            return Fallback(node, "it may write through a broadcast")
        if _is_copy_traced_as_view(node):
            return Fallback(node, "tracing would take this copy for a view")
        call = _shrunken_call(node) if calls.name_of(node) in _CHECKED else None
        if call is None or (text := repr((node.target, call))) in tried:
            continue
        tried.add(text)
        error = _eager_error(node, call, contextlib.nullcontext())
        if error and sets_autocast:  # a 16-bit result shows which dtype autocast chose
            result = value_of(node)
            dtype = result.dtype if result.element_size() == 2 else torch.bfloat16
            error = _eager_error(node, call, torch.autocast(result.device.type, dtype))
        if error:
            return Fallback(node, f"eager refuses it ({error})")
    return None


def _may_write_to_broadcast(node: Node) -> bool:
    """Eager may refuse such a write, but tracing turns it into `old + (new - old)`.

    Tracing does so even if the broadcast made no axis longer.
    """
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


def _is_copy_traced_as_view(node: Node) -> bool:
    """Whether eager copies here because a mutated argument is not dense.

    Tracing replaces a mutated argument by a new, dense tensor, and so returns a view of it.
    """
    if calls.name_of(node) not in _COPY_IF_NEEDED or not isinstance(source := node.args[0], Node):
        return False
    base = base_of(source)
    if base.op != "placeholder" or not calls.is_plain(base) or share_memory(node, source):
        return False
    return may_be_written(value_of(base)) and memory_order(value_of(base)) is None


def _shrunken_call(node: Node) -> Any:
    """The node's args and kwargs with small sizes, which are equal wherever the real ones are."""
    tensors = [value_of(x) for x in node.all_input_nodes]
    if not (tensors and all(map(calls.is_plain, [node, *node.all_input_nodes]))):
        return None
    if has_free_unbacked_symbols(tensors) or value_of(node).device.type not in DEVICES:
        return None
    sizes = sorted({0, 1, *(hint_of(size) for x in tensors for size in x.shape)})

    def shrink(source: Node) -> Any:
        x = value_of(source)
        return _SmallTensor([sizes.index(hint_of(size)) for size in x.shape], x.dtype, x.device)

    def as_sizes(x: Any) -> Any:
        """The only list that these ops take is `normalized_shape`."""
        is_shape = isinstance(x, list | tuple)
        return [sizes.index(size) if size in sizes else size for size in x] if is_shape else x

    args, kwargs = map_arg(node.args, shrink), map_arg(node.kwargs, shrink)
    return [as_sizes(x) for x in args], {name: as_sizes(x) for name, x in kwargs.items()}


def _eager_error(node: Node, call: Any, mode: Any) -> Exception | None:
    """What eager raises for the shrunken call. A false alarm costs speed, but no result."""

    def make(x: Any) -> Any:
        return (
            torch.ones(x.shape, dtype=x.dtype, device=x.device)
            if isinstance(x, _SmallTensor)
            else x
        )

    with unset_fake_temporarily(), mode, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a warning would name the shrunken sizes
        args, kwargs = tree_map(make, call)
        try:
            calls.function_of(node)(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            return error
    return None
