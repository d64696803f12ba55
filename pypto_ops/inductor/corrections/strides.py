"""Keeps the strides that tracing finds and those of the real tensors alike."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from pypto_ops._torch import DisableAutocast
from pypto_ops.inductor.graph import calls, memory
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    graph_modules,
    is_contiguous,
    memory_order,
    value_of,
)

aten = torch.ops.aten
_NEED_STRIDES = (aten.view, aten._unsafe_view, aten.as_strided)
_CONTIGUOUS_RESULTS = (
    *("index_add_", "index_copy_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"),
    *("masked_fill_", "masked_scatter_", "tril_", "triu_", "cumsum_", "cumprod_", "copysign_"),
)


def keep_through_writes(root: GraphModule) -> None:
    """In Dynamo's graph, `x.tril_()` becomes `x.copy_(x.tril())`.

    Otherwise tracing replaces x by a contiguous result. Later results would have other strides
    than in eager, and a later `view` could fail.
    """
    for module in graph_modules(root):
        writes = [node for node in module.graph.nodes if _loses_strides(node)]
        for node in writes:
            _spell_as_copy(node)
        if writes:
            module.recompile()


def _loses_strides(node: Node) -> bool:
    is_listed = node.op == "call_method" and node.target in _CONTIGUOUS_RESULTS
    return is_listed and calls.is_plain(node) and not is_contiguous(value_of(node))


def _spell_as_copy(node: Node) -> None:
    name = str(node.target).removesuffix("_")
    with node.graph.inserting_before(node):
        result = node.graph.call_method(name, node.args, node.kwargs)
    operands: Any = map_arg((node.args, node.kwargs), value_of)
    (tensor, *args), kwargs = operands
    with tensor.fake_mode, DisableAutocast():
        result.meta = node.meta | {"example_value": getattr(tensor, name)(*args, **kwargs)}
    node.target, node.args, node.kwargs = "copy_", (node.args[0], result), {}


def restore_before_views(graph: Graph) -> None:
    """An ATen op's real result may have other strides than its fake one, as `index_fill`'s does.

    If a view relies on the fake strides, `contiguous` restores them. It copies only if it must.
    """
    for node in [x for x in graph.nodes if _is_computed_by_aten(x)]:
        order, users = memory_order(value_of(node)), list(node.users)
        if order is None or len(order) < 2:
            continue
        if not any(memory.packet_of(x) in _NEED_STRIDES for x in memory.with_views(node)):
            continue
        insert = Inserter(node)
        if is_contiguous(value_of(node)):
            restored = insert(aten.contiguous.default, node)
        else:
            dense = insert(aten.contiguous.default, insert(aten.permute.default, node, list(order)))
            restored = insert(aten.permute.default, dense, [order.index(x) for x in sorted(order)])
            # Autograd would not let the caller write to a result that is a view.
            restored = insert(aten.detach.default, restored)
        for user in users:
            user.replace_input_with(node, restored)


def _is_computed_by_aten(node: Node) -> bool:
    op: Any = node.args[0] if node.target is operator.getitem else node
    if getattr(op.target, "namespace", "") != "aten" or memory.may_be_view(op):
        return False
    # These are told their layout.
    is_exact = (
        "empty" in op.target.__name__ or op.kwargs.get("memory_format") is torch.contiguous_format
    )
    return not is_exact and calls.is_plain(node)
