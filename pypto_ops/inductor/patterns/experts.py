"""Gives the grouped products of a mixture of experts to `torch.ops.pypto.grouped_mm`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from pypto_ops._torch import DisableAutocast
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import Inserter, Unfusable, argument, erase_unused, value_of

pypto = torch.ops.pypto


def claim_grouped_mm(node: Node) -> list[Node]:
    a, offs, bias = (argument(node, *x) for x in [(0, "input"), (2, "offs"), (3, "bias")])
    b = argument(node, 1, "mat2", node.kwargs.get("weight"))  # as `transformers` names it
    calls.check_operands(a, b, node)
    if (value_of(a).dim(), value_of(b).dim()) != (2, 3) or not calls.is_plain(offs):
        raise Unfusable("the kernel takes groups of rows, with one matrix for each group")
    if bias is not None or len({value_of(x).dtype for x in (a, b, node)}) > 1:
        raise Unfusable("the kernel has no bias, and one dtype")
    if any(value_of(x).device != value_of(node).device for x in (b, offs)):
        raise Unfusable("its operands are on several devices")
    calls.check_result(node)
    calls.check_saved(node, a, b, offs)
    insert = Inserter(node)
    is_exported = "example_value" not in node.meta  # and so has autocast's casts spelled out
    result = insert(pypto.grouped_mm.default if is_exported else _grouped_mm, a, b, offs)
    node.replace_all_uses_with(insert.with_layout_of(result, node))
    erase_unused([node])
    return [node]


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Autocast would lower our op's operands, and does not lower eager's."""
    with DisableAutocast():
        return pypto.grouped_mm(a, b, offs)
