"""The passes that follow autograd, in their order, for a graph that Inductor will not see."""

from __future__ import annotations

from torch.fx import GraphModule

from pypto_ops.inductor.fusion.fuse import fuse_products_and_pointwise
from pypto_ops.inductor.graph.nodes import graph_modules
from pypto_ops.inductor.patterns import claims
from pypto_ops.inductor.report import Explanation


def fuse(root: GraphModule, report: Explanation | None) -> None:
    """The graph stays functional, as an exported program must."""
    for module in graph_modules(root):
        claims.claim_flash_attention(module.graph, report)
        fuse_products_and_pointwise(module.graph, report)
        module.recompile()


def optimize(root: GraphModule, report: Explanation | None) -> None:
    """For a graph that runs in this process."""
    fuse(root, report)
