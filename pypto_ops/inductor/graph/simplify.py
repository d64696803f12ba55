"""Removes repeated work and needless copies from a functional ATen graph."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from pypto_ops._torch import FakeTensor, OpOverload, unset_fake_temporarily
from pypto_ops.inductor.graph import memory
from pypto_ops.inductor.graph.memory import accesses, owner_of, refresh_views, written_by
from pypto_ops.inductor.graph.nodes import Inserter, is_one, value_of

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)
# These read any strides in place, and their results' layouts do not follow their operands'.
_TAKE_STRIDES = ("_attention_forward", "_general_attention_forward")


def merge_equal_nodes(graph: Graph) -> None:
    """Common subexpression elimination. A result stays, or it could share memory with another."""
    refresh_views(graph)
    results = graph.output_node().all_input_nodes
    kept = {*results, *map(owner_of, results)}
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if written_by(node):
            seen.clear()
        elif _is_pure(node):
            # The text tells 1 from 1.0 and from True, and a node's text is its unique name.
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node and node not in kept:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    return (
        isinstance(node.target, OpOverload)
        and node.target.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and isinstance(value_of(node), torch.Tensor)
        and "unbacked_bindings" not in node.meta
    )


def fill_scalars_in_place(module: GraphModule) -> None:
    """A constant with no axes is filled in on its device, and not copied there in each call."""
    for node in list(module.graph.nodes):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.lift_fresh_copy.default and source.op == "get_attr":
            constant = operator.attrgetter(source.target)(module)
            if constant.dim() or not constant.is_cpu or isinstance(constant, FakeTensor):
                continue
            with unset_fake_temporarily():
                number = constant.item()
        elif node.target is aten._to_copy.default and source.target is aten.full.default:
            if value_of(node).dim() or value_of(node).dtype != value_of(source).dtype:
                continue
            number = source.args[1]
        else:
            continue
        like = {"dtype": value_of(node).dtype, "device": value_of(node).device}
        node.replace_all_uses_with(Inserter(node)(aten.full.default, [], number, **like))
        module.graph.erase_node(node)


def drop_copies(graph: Graph) -> None:
    """Removes each copy that neither its readers nor the graph's caller could tell is missing."""
    refresh_views(graph)
    for node in [x for x in graph.nodes if x.target in _COPIES]:
        if _can_stand_in(source := node.all_input_nodes[0], node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    refresh_views(graph)


def _can_stand_in(source: Node, copy: Node) -> bool:
    old, new = value_of(source), value_of(copy)
    readers = [user for user, _ in accesses(copy)]
    if (
        (old.dtype, old.device) != (new.dtype, new.device)
        or not (old.layout is new.layout is torch.strided)
        or old.is_neg()
        or old.is_conj()
        or any(x.op == "output" for x in readers)
        or any(map(written_by, [*readers, *(user for user, _ in accesses(owner_of(source)))]))
        # These count from the start of the storage.
        or any("as_strided" in str(x.target) for x in [*readers, *memory.with_views(copy)])
        or any(x.target is aten.view.dtype for x in memory.with_views(copy))
    ):
        return False
    if memory.same_layout(old, new):
        return True
    has_dense_rows = is_one(old.stride(-1)) and not memory.is_broadcast(old)
    return has_dense_rows and all(
        getattr(x.target, "_opname", "") in _TAKE_STRIDES for x in copy.users
    )
