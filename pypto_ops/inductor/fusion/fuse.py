"""Replaces products, with what follows them, by calls of `torch.ops.pypto.fused`."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.writer import write_module
from pypto_ops.inductor.fusion import decompositions, factories, lowering, operands, rows
from pypto_ops.inductor.fusion.epilogues import EpilogueMatcher
from pypto_ops.inductor.fusion.matcher import Match, Matcher
from pypto_ops.inductor.fusion.region import PRODUCTS, VIEWS, full_shape
from pypto_ops.inductor.graph.nodes import Inserter, Unfusable, erase_unused, tensors_of, value_of
from pypto_ops.inductor.graph.plans import tiling_of
from pypto_ops.inductor.report import Explanation, FusedKernel

aten = torch.ops.aten


def fuse_products(graph: Graph, report: Explanation | None) -> None:
    """Makes a kernel of each product and its epilogue. Inductor will compile the other nodes."""
    _fuse(graph, _products(graph), EpilogueMatcher, report, {})


def fuse_products_and_pointwise(graph: Graph, report: Explanation | None) -> None:
    """Also makes a kernel of each chain of pointwise ops and reductions that the products leave."""
    reasons: dict[Node, str] = {}
    decompositions.decompose(graph, reasons)
    others = [x for x in graph.nodes if lowering.is_pointwise(x) or x.target in rows.REDUCTIONS]
    # These come last, since most have by then become values inside their users' kernels.
    others += [x for x in graph.nodes if x.target in factories.FACTORIES]
    if any(not x.is_cpu for node in graph.nodes for x in tensors_of(node)):
        # The host's bookkeeping, such as an optimizer's count of steps, launches nothing.
        others = [x for x in others if value_of(x).dim() or not value_of(x).is_cpu]
    _fuse(graph, _products(graph) + others, Matcher, report, reasons)


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in PRODUCTS]


def _fuse(
    graph: Graph,
    seeds: list[Node],
    matcher: type[Matcher],
    report: Explanation | None,
    reasons: dict[Node, str],
) -> None:
    for seed in seeds:
        if not seed.users:  # dead, or part of an earlier kernel
            continue
        try:
            match = matcher(seed, reasons).match()
        except Unfusable as reason:
            reasons.setdefault(seed, str(reason))
            continue
        if _is_worth_a_kernel(match):
            call = _replace(match)
            if report is not None:
                call.meta["kernel"] = _describe(match, call)  # for later passes to replace
                report.kernels.append(call.meta["kernel"])
    if report is not None:
        report.skipped += [(node.name, reasons[node]) for node in graph.nodes if node in reasons]


def _is_worth_a_kernel(match: Match) -> bool:
    """A mere copy or cast is left to a later pass, or to PyTorch. `x * 1` has no steps either."""
    copies = (aten.clone.default, *lowering.CASTS, *VIEWS)
    computes = any(node.target not in copies for node in match.region.members)
    return bool(match.call.spec.steps or (computes and match.call.results))


def _replace(match: Match) -> Node:
    sources, sizes, spec, results = match.call
    seed, device = match.region.seed, value_of(match.region.seed).device
    filled = {
        x: operands.on_device(x, seed) for x in sources if x and operands.is_host_scalar(x, device)
    }
    insert = Inserter(max([match.place, *filled.values()]), origin=seed)
    tensors = [
        filled.get(x, x) if x else operands.shaped_like(full_shape(seed, None), seed, insert)
        for x in sources
    ]
    call = insert(torch.ops.pypto.fused.default, tensors, sizes, spec.to_text())
    for index, old in enumerate(results):
        new = insert(operator.getitem, call, index)
        while value_of(new).dim() < value_of(old).dim():
            new = insert(aten.unsqueeze.default, new, 0)
        if value_of(new).dim() > value_of(old).dim():  # a reduction has dropped the last axis
            new = insert(aten.squeeze.dim, new, -1)
        old.replace_all_uses_with(new)
    members = list(match.region.members)
    chains = [factories.sources_of(x) for node in members for x in node.all_input_nodes]
    made = (x for chain in chains if chain[-1].target in factories.FACTORIES for x in chain)
    erase_unused([*members, *made])
    for node in reversed([x for x in match.displaced if x.users]):
        insert.last.append(node)
    return call


def _describe(match: Match, call: Node) -> FusedKernel:
    names = [node.name for node in sorted(match.region.members) if node.target not in VIEWS]
    return FusedKernel(names, write_module(kind_of(match.call.spec)), tiling_of(call))
