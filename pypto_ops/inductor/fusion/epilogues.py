"""Shortens a product's epilogue where Inductor would compute its last ops for free.

Inductor fuses a pointwise op into the loop that reads its result. Computing that op in our kernel
would then only add a tensor for the kernel to store, or make the stored one wider.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from pypto_ops.inductor.fusion import lowering, operands
from pypto_ops.inductor.fusion.matcher import Matcher
from pypto_ops.inductor.fusion.region import VIEWS, Region
from pypto_ops.inductor.graph.nodes import Unfusable, value_of

aten = torch.ops.aten
_REDUCTIONS = (aten.sum, aten.mean, aten.var_mean, aten.var, aten.amax, aten.amin)


class EpilogueMatcher(Matcher):
    """For a graph whose other nodes go to Inductor."""

    def _check_operands(self, node: Node) -> None:
        """Inductor passes such a scalar for free, where we would need a fill or another plan."""
        for source in node.all_input_nodes if node.target not in VIEWS else []:
            is_number = not isinstance(value_of(source), torch.Tensor)
            if is_number or operands.is_host_scalar(source, value_of(node).device):
                raise Unfusable(f"the scalar {source} is not known at compile time")

    def _part_to_fuse(self, region: Region) -> Region:
        for node in reversed(list(region.members)[1:]):
            if node.target in VIEWS or not all(
                user not in region.members and _is_generated_by_inductor(user)
                for user in node.users
            ):
                continue
            inside = [source for source in node.all_input_nodes if source in region.members]
            is_widening = node.target in lowering.CASTS and (
                value_of(node).element_size() > value_of(inside[0]).element_size()
            )
            if is_widening or all(_is_stored(region, source) for source in inside):
                self._reasons[node] = "Inductor computes it inside the loop that uses it"
                region = region.without(node)
        return region


def _is_generated_by_inductor(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    return lowering.is_pointwise(node) or packet in _REDUCTIONS


def _is_stored(region: Region, node: Node) -> bool:
    while node.target in VIEWS:
        node = node.all_input_nodes[0]
    return region.is_needed_outside(node)
