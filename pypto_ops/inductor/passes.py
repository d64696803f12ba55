"""The passes that follow autograd, in their order, for a graph that Inductor will not see."""

from __future__ import annotations

from torch.fx import GraphModule

from pypto_ops.inductor.corrections import strides
from pypto_ops.inductor.fusion.concatenations import spell_as_cat
from pypto_ops.inductor.fusion.destinations import write_to_destinations
from pypto_ops.inductor.fusion.fuse import fuse_products_and_pointwise
from pypto_ops.inductor.fusion.jobs import batch_launches, described
from pypto_ops.inductor.fusion.places import mark_ranges
from pypto_ops.inductor.fusion.siblings import share_inputs
from pypto_ops.inductor.fusion.views import move_views_out
from pypto_ops.inductor.graph.nodes import graph_modules
from pypto_ops.inductor.graph.simplify import drop_copies, fill_scalars_in_place, merge_equal_nodes
from pypto_ops.inductor.in_place import write_in_place
from pypto_ops.inductor.patterns import claims
from pypto_ops.inductor.report import Explanation


def fuse(root: GraphModule, report: Explanation | None) -> None:
    """The graph stays functional, as an exported program must."""
    for module in graph_modules(root):
        claims.claim_after_autograd(module.graph, report)
        fuse_products_and_pointwise(module.graph, report)
        module.recompile()


def optimize(root: GraphModule, report: Explanation | None) -> None:
    """For a graph that runs in this process."""
    for module in graph_modules(root):
        graph = module.graph
        claims.claim_after_autograd(graph, report)
        fill_scalars_in_place(module)
        merge_equal_nodes(graph)
        spell_as_cat(graph)
        drop_copies(graph)
        mark_ranges(graph)
        move_views_out(graph)
        merge_equal_nodes(graph)
        fuse_products_and_pointwise(graph, report)
        share_inputs(graph, report)
        write_in_place(graph)
        with described(graph, report):
            write_to_destinations(graph, report)
            batch_launches(graph)
        strides.restore_before_views(graph)
        module.recompile()
