"""Gives `explain` a reason for each node that PyTorch computes after all our passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from pypto_ops._torch import HigherOrderOperator
from pypto_ops.inductor.graph.nodes import graph_modules, tensors_of
from pypto_ops.inductor.planned_graph import record_of
from pypto_ops.inductor.report import Explanation
from pypto_ops.inductor.segments import is_free


@contextlib.contextmanager
def explained(root: GraphModule, report: Explanation | None) -> Iterator[None]:
    """Goes around the passes. A reason that one gives is dropped if another takes the node."""
    if report is None:
        yield
        return
    count = len(report.skipped)
    yield
    before_autograd, given = dict(report.skipped[:count]), dict(report.skipped[count:])
    report.skipped[count:] = [
        (node.name, given.get(node.name) or _reason(node, before_autograd))
        for module in graph_modules(root)
        for node in module.graph.nodes
        if _is_left(node)
    ]


def _is_left(node: Node) -> bool:
    has_tensors = any(map(tensors_of, (node, *node.all_input_nodes)))
    is_check = "_assert_tensor_metadata" in str(node.target)
    return has_tensors and not (is_free(node) or is_check or record_of(node))


def _reason(node: Node, before_autograd: dict[str, str]) -> str:
    source, _ = (node.meta.get("source_fn_stack") or [(None, None)])[-1]
    if source in before_autograd:
        return before_autograd[source]
    if isinstance(node.target, HigherOrderOperator):
        return f"PyTorch runs {node.target.name()} itself"
    return f"no kernel stands for this call of {node.target}"
