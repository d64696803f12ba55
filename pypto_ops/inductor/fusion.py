"""The graph pass that replaces each match by a call of `torch.ops.pypto.fused`."""

from __future__ import annotations

import functools
import operator
from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node, map_arg

from pypto_ops.inductor import fused_op
from pypto_ops.inductor.matcher import PRODUCTS, Match, Unfusable, match_product, value_of
from pypto_ops.inductor.report import Explanation, FusedKernel
from pypto_ops.inductor.writer import write_module
from pypto_ops.targets.cache import cache_key

aten = torch.ops.aten


class FusionPass(CustomGraphPass):
    """`before` holds the user's own passes for this hook. A `report` is filled in as it goes."""

    def __init__(self, before: list[Any], report: Explanation | None = None):
        self._before = before
        self._report = report

    def __call__(self, graph: Graph) -> None:
        for other in self._before:
            other(graph)
        for node in [node for node in graph.nodes if node.target in PRODUCTS]:
            try:
                match = match_product(node)
            except Unfusable as reason:
                if self._report is not None:
                    self._report.skipped.append((node.name, str(reason)))
                continue
            call = _replace(graph, match)
            if self._report is not None:
                _record(self._report, match, call)

    def uuid(self) -> str | None:
        """Inductor's cache key for this pass. None turns its cache off."""
        others = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._before]
        if self._report is not None or None in others:
            return None
        return cache_key(_package_sources(), others)


@functools.cache
def _package_sources() -> str:
    """Torch's key leaves out our fake implementations and backward formulas, so ours has them."""
    files = sorted(Path(__file__).parents[1].glob("*/*.py"))
    return cache_key([file.read_bytes() for file in files])


def _replace(graph: Graph, match: Match) -> Node:
    last = match.nodes[-1]

    def insert(target: Any, *args: Any) -> Node:
        node = graph.call_function(target, args)
        node.meta = {
            key: last.meta[key] for key in ("stack_trace", "nn_module_stack") if key in last.meta
        }
        with value_of(last).fake_mode:  # type: ignore[attr-defined]
            node.meta["val"] = target(*map_arg(args, value_of))
        return node

    tensors = [match.a, match.b, *(node for node, _ in match.inputs)]
    shape = match.view.args[1] if match.view else []
    with graph.inserting_before(last):
        call = insert(torch.ops.pypto.fused.default, tensors, shape, match.spec().to_text())
        result = insert(operator.getitem, call, 0)
        if match.view:
            result = insert(aten.reshape.default, result, shape)
        while value_of(result).dim() < value_of(last).dim():
            result = insert(aten.unsqueeze.default, result, 0)
    last.replace_all_uses_with(result)
    for node in reversed(match.nodes):
        graph.erase_node(node)
    return call


def _record(report: Explanation, match: Match, call: Node) -> None:
    tensors, shape, spec = map_arg(call.args, value_of)
    launches = fused_op.plan(tensors, shape, spec, call.meta["val"][0])  # type: ignore[arg-type]
    tiling = next((tiling for _, tiling in launches), None)
    names = [node.name for node in match.nodes]
    report.kernels.append(FusedKernel(names, write_module(match.spec()), tiling))
    if match.stopped_at:
        report.skipped.append((match.stopped_at[0].name, match.stopped_at[1]))
