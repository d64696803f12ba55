"""Keeps the gradient of a maximum or a minimum from becoming NaN.

That gradient finds the elements that equal the result, and divides by their count. If the backward
pass computed the elements again, in another kernel, they could differ in their last bits.
"""

from __future__ import annotations

import torch
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from pypto_ops.inductor.graph.nodes import base_of

aten = torch.ops.aten
_EXTREMA = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)


def save_operands(joint: Graph) -> None:
    for target in _EXTREMA:
        for node in joint.find_nodes(op="call_function", target=target):
            base_of(node.all_input_nodes[0]).meta["recompute"] = CheckpointPolicy.MUST_SAVE
