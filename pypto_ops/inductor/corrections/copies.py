"""Keeps the copies in a joint graph that Inductor and the partitioner would wrongly remove.

Both treat the graph as functional. But its inputs may be overwritten at its end, some of its ops
are later made to work in place, and its results may be written to by the caller.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from pypto_ops._torch import HigherOrderOperator, OpOverload
from pypto_ops.inductor.graph.nodes import base_of, known_equal, share_memory, tensors_of

# Parts of the names of ops that write to their first argument, or that Inductor may make do so.
_WRITERS = ("copy_.", "scatter", "index_put")


def overwritten_inputs(module: GraphModule) -> list[Tensor]:
    """The inputs that Dynamo's graph mutates, and their bases, which AOTAutograd may pass."""
    inputs = [x for node in module.graph.find_nodes(op="placeholder") for x in tensors_of(node)]
    changed = [x for x in inputs if not x.is_inference() and x._version]
    return changed + [x._base for x in changed if x._base is not None]


def forbid_recomputing(graph: Graph, overwritten: list[Tensor]) -> None:
    """What was computed from an input cannot be computed again once that is overwritten."""
    pending = _inputs_like(graph, overwritten)
    while pending:
        for user in (node := pending.pop()).users:
            if user.op == "call_function" and share_memory(user, node):
                pending.append(user)
            elif user.op == "call_function" and tensors_of(user):
                user.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def insert_barriers(graph: Graph, overwritten: list[Tensor]) -> None:
    """Inductor drops a copy that changes no strides, unless it knows nothing of the source.

    So each copy that is needed reads its source through an opaque identity function, which is an
    optimization barrier until `remove_barriers` runs.
    """
    forbid_recomputing(graph, overwritten)
    sources = {node: x for node in graph.nodes if (x := _copied_by(node))}

    def origin(node: Node) -> Node:
        base = base_of(node)
        return origin(sources[base]) if base in sources else base

    written = {origin(x) for node in graph.nodes for x in _written_by(node)}
    written |= set(_inputs_like(graph, overwritten))
    results = defaultdict(set)
    for node in graph.output_node().all_input_nodes:
        results[origin(node)].add(base_of(node))
    needed = [node for node in sources if origin(node) in written or len(results[origin(node)]) > 1]
    for node in needed:
        with graph.inserting_before(node):
            node.replace_input_with(sources[node], graph.call_function(_barrier, (sources[node],)))


def remove_barriers(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_barrier):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def _inputs_like(graph: Graph, tensors: list[Tensor]) -> list[Node]:
    """The inputs of the same shape and dtype. A false match only costs a copy or a saved tensor."""
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        for x in tensors_of(node)
        if any(x.dtype == y.dtype and known_equal(x.shape, y.shape) for y in tensors)
    ]


def _barrier(tensor: Tensor) -> Tensor:
    return tensor


def _copied_by(node: Node) -> Node | None:
    from pypto_ops._torch.inductor import noop_registry  # only Inductor's graphs come here

    if node.target not in noop_registry:
        return None
    place = noop_registry[node.target][1]
    source: Any = node.args[place] if isinstance(place, int) else place(node.args)
    is_copy = isinstance(source, Node) and not share_memory(node, source)
    # Inductor's table also lists casts and scatters, most of which are not plain copies.
    return source if is_copy and _has_same_type(node, source) else None


def _has_same_type(first: Node, second: Node) -> bool:
    pairs = zip(tensors_of(first), tensors_of(second), strict=False)
    return all(x.dtype == y.dtype and known_equal(x.shape, y.shape) for x, y in pairs)


def _written_by(node: Node) -> list[Node]:
    if isinstance(node.target, HigherOrderOperator):
        return node.all_input_nodes if "functional" in node.target.name() else []
    is_writer = isinstance(node.target, OpOverload) and any(
        part in str(node.target) for part in _WRITERS
    )
    return node.all_input_nodes[:1] if is_writer else []
