"""Reads and edits FX graphs, whose nodes carry fake tensors of sizes that may be symbolic."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import (
    guard_scalar,
    has_free_unbacked_symbols,
    statically_known_true,
)

from pypto_ops._torch import (
    CompileContext,
    DisableAutocast,
    _LazyGraphModule,
    has_storage,
    is_alias_of,
    tree_leaves,
)
from pypto_ops._torch.compiler import dynamo_config

aten = torch.ops.aten
DEVICES = ("cpu", "npu", "cuda")
PERMUTES = (aten.permute.default, aten.transpose.int, aten.t.default)
_PROVENANCE = ("stack_trace", "nn_module_stack", "torch_fn", "custom")
_MAX_SPECIALIZED = 4  # compiles of one function, which is half of Dynamo's limit


class Unfusable(Exception):
    """Raised to leave a node in the graph. Its message is the reason that `explain` gives."""


def value_of(node: Any) -> Any:
    """Dynamo and the ATen tracers keep a node's fake value under different names."""
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def specialized(scalar: Any) -> float:
    """A number's present value. If it is symbolic, another value will compile the graph again."""
    value = value_of(scalar)
    if isinstance(value, int | float):
        return value
    if not isinstance(value, torch.SymInt | torch.SymFloat) or has_free_unbacked_symbols(value):
        raise Unfusable(f"{scalar} is known only at run time")
    # Without `dynamic=True`, a number is symbolic only because it has been seen to change.
    compile_id = CompileContext.current_compile_id()
    has_changed = dynamo_config.assume_static_by_default
    if has_changed or not compile_id or (compile_id.frame_compile_id or 0) >= _MAX_SPECIALIZED:
        raise Unfusable(f"{scalar} changes between calls")
    return guard_scalar(value)


def share_memory(first: Node, second: Node) -> bool:
    # Sparse tensors have no storage to compare, and nor have those under vmap.
    ours, theirs = (list(filter(has_storage, tensors_of(x))) for x in (first, second))
    return any(is_alias_of(x, y) for x in ours for y in theirs)


def base_of(node: Node) -> Node:
    """The node that allocated the memory which `node` views. That may be `node` itself."""
    while sources := [x for x in node.all_input_nodes if share_memory(x, node)]:
        node = sources[0]
    return node


def may_be_written(tensor: Tensor) -> bool:
    """Whether Dynamo's graph may mutate the tensor. An inference tensor has no version to tell."""
    return tensor.is_inference() or tensor._version > 0


def tensors_of(node: Node) -> list[Tensor]:
    if isinstance(value := value_of(node), Tensor):  # much quicker than `tree_leaves`
        return [value]
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def known_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes agree for all sizes. Unlike `==`, this never adds a guard."""
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def hint_of(size: Any) -> int:
    """A size's present value, with no guard on it."""
    return size if isinstance(size, int) else size.node.hint


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The axes of a dense tensor from outermost to innermost, or None if it has gaps."""
    axes = list(range(tensor.dim()))
    if any(statically_known_true(size == 0) for size in tensor.shape):
        return tuple(axes)
    long_axes = [axis for axis in axes if not is_one(tensor.size(axis))]
    found: list[int] = []
    step: Any = 1
    for _ in long_axes:
        fits = (a for a in long_axes if statically_known_true(tensor.stride(a) == step))
        if (axis := next((a for a in fits if a not in found), None)) is None:
            return None
        found.append(axis)
        step = step * tensor.size(axis)
    return tuple(found.pop() if axis in long_axes else axis for axis in axes)


def is_contiguous(tensor: Tensor) -> bool:
    return memory_order(tensor) == tuple(range(tensor.dim()))


def permutation_of(node: Node) -> list[int]:
    """For one of `PERMUTES`: the source's axis that each of the result's is."""
    axes = list(range(value_of(node).dim()))
    if node.target is aten.permute.default:
        return [axes[axis] for axis in argument(node, 1, "dims")]
    first, second = (argument(node, i + 1, f"dim{i}", -i) for i in range(2))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return axes


class Inserter:
    """Adds calls to a graph, in order, just after `place`."""

    def __init__(self, place: Node, origin: Node | None = None):
        self.last = place
        self._origin = origin or place

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        graph, meta = self.last.graph, self._origin.meta
        with graph.inserting_after(self.last):
            node = self.last = graph.call_function(target, args, kwargs)
        node.meta = {key: meta[key] for key in _PROVENANCE if key in meta}
        fake_args, fake_kwargs = map_arg((args, kwargs), value_of)
        fake_mode = tree_leaves(value_of(self._origin))[0].fake_mode
        with fake_mode, DisableAutocast():
            value = target(*fake_args, **fake_kwargs)
        node.meta["example_value" if "example_value" in meta else "val"] = value
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value_of(node).dtype == dtype else self(aten.to.dtype, node, dtype)

    def with_layout_of(self, node: Node, old: Node) -> Node:
        """`node`, copied if its layout differs from that of `old`, whose users may rely on it."""
        return self.with_order(node, memory_order(value_of(old)))

    def with_order(self, node: Node, order: Sequence[int] | None) -> Node:
        if order is None or order == memory_order(value_of(node)):
            return node
        node = self(aten.permute.default, node, list(order))
        node = self(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self(aten.permute.default, node, [order.index(axis) for axis in range(len(order))])


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def erase_dead(node: Node, kept: Collection[Node] = ()) -> None:
    """Erases an unused node, and then the pure ones that only it used."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if not (node._erased or node.users or node in kept or node.is_impure()):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def is_training(module: GraphModule) -> bool:
    """Whether Dynamo's graph will have a backward pass."""
    return any(x.grad_fn for node in module.graph.nodes for x in tensors_of(node))


def graph_modules(root: GraphModule) -> list[GraphModule]:
    """`root` and its subgraphs, such as the bodies of `torch.cond` and of checkpoints."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def copy_of(module: GraphModule) -> GraphModule:
    """A runnable copy that later edits to the graphs of `module` do not affect."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    copy = _LazyGraphModule(module, graph)  # its code is written when it is first run
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, copy_of(child))
    return copy
