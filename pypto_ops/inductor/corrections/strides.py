"""Keeps a tensor's strides through the in-place ops whose functional forms are contiguous.

Tracing replaces the tensor by that form's result. Later results would then have other strides than
in eager, and a later `view` could fail.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node, map_arg

from pypto_ops._torch import DisableAutocast
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import graph_modules, is_contiguous, value_of

_CONTIGUOUS_RESULTS = (
    *("index_add_", "index_copy_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"),
    *("masked_fill_", "masked_scatter_", "tril_", "triu_", "cumsum_", "cumprod_", "copysign_"),
)


def keep_through_writes(root: GraphModule) -> None:
    """In Dynamo's graph, `x.tril_()` becomes `x.copy_(x.tril())`."""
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
