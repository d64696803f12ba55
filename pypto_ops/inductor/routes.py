"""Chooses whether Inductor compiles what our kernels leave of a graph.

Without Inductor a graph runs as one plan, which costs the host less for each launch, and needs less
memory and no C++ of Inductor's. But an op that no kernel takes is then not fused at all.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tag
from torch.fx import GraphModule, Node
from torch.types import py_sym_types

from pypto_ops._torch.compiler import inductor_config
from pypto_ops.generate.spec import FLOAT_NAMES
from pypto_ops.inductor.corrections.workarounds import shows_rounding
from pypto_ops.inductor.graph.calls import is_inactive_dropout, is_plain, name_of
from pypto_ops.inductor.graph.nodes import is_training, share_memory, tensors_of, value_of
from pypto_ops.runtime.selection import chosen_name

HOOK = "post_grad_custom_pre_pass"
_GLOBAL_SETTINGS = (
    *("freezing", "pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass"),
    *(HOOK, "post_grad_custom_post_pass"),
)
_PRODUCTS = ("linear", "matmul", "addmm", "baddbmm")
# Kernels take these in most cases, as they do pointwise ops.
_TAKEN = (
    *(*_PRODUCTS, "softmax", "layer_norm", "rms_norm"),
    *("mean", "sum", "embedding", "cat", "index_copy", "to", "contiguous", "reshape"),
    *("arange", "zeros", "ones", "full", "new_ones", "new_zeros", "and", "or", "invert"),
)
_FEWEST_PRODUCTS = 8
_SHORT_ROW = 32
_CALL_COST = 1 << 14  # a call takes about as long as writing this many elements
_MOST_LEFT = 1 / 8  # of the cost of all nodes


def is_on_npu(module: GraphModule) -> bool:
    return any(x.device.type == "npu" for node in module.graph.nodes for x in tensors_of(node))


def suits_inductor(module: GraphModule, settings: dict[str, Any]) -> bool:
    """`module` is Dynamo's graph, with its attention claimed."""
    if is_on_npu(module):
        return False
    if torch.__version__ < "2.13" and _is_on_cpu(module) and shows_rounding(module):
        return False  # its C++ then skips the rounding, even under `emulate_precision_casts`
    if settings or any(getattr(inductor_config, name) for name in _GLOBAL_SETTINGS):
        return True  # the user counts on Inductor
    can_plan = _is_on_cpu(module) and _is_fixed(module) and not is_training(module)
    return not (can_plan and _is_mostly_ours(module))


def _is_on_cpu(module: GraphModule) -> bool:
    tensors = (x for node in module.graph.nodes for x in tensors_of(node))
    return chosen_name() != "triton" and all(x.is_cpu for x in tensors)


def _is_fixed(module: GraphModule) -> bool:
    """A plan is made for one set of sizes."""
    nodes = module.graph.nodes
    sizes = (size for node in nodes for x in tensors_of(node) for size in x.shape)
    return not any(isinstance(x, py_sym_types) for x in (*map(value_of, nodes), *sizes))


def _is_mostly_ours(module: GraphModule) -> bool:
    """Whether the graph has many products, and little that would be left to PyTorch."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call") and _computes(node)]
    taken = list(filter(_is_taken, calls))
    is_model = sum(name_of(node) in _PRODUCTS for node in taken) >= _FEWEST_PRODUCTS
    leaves_little = sum(map(_cost, taken)) >= (1 - _MOST_LEFT) * sum(map(_cost, calls))
    return is_model and leaves_little and not any(map(_looks_up_short_rows, calls))


def _looks_up_short_rows(node: Node) -> bool:
    """As a bias by relative position does. A kernel loads each row by itself, which is slow."""
    if name_of(node) not in ("embedding", "index_select", "getitem") or not is_plain(node):
        return False
    result = value_of(node)
    is_lookup = result.is_floating_point() and len(node.all_input_nodes) > 1
    return is_lookup and result.numel() > _CALL_COST and result.size(-1) <= _SHORT_ROW


def _computes(node: Node) -> bool:
    is_view = any(share_memory(node, source) for source in node.all_input_nodes)
    return bool(tensors_of(node)) and not is_view and not is_inactive_dropout(node)


def _is_taken(node: Node) -> bool:
    if getattr(node.target, "namespace", None) == "pypto":
        return True
    if not is_plain(node):
        return False
    name, dtype = name_of(node), value_of(node).dtype
    if dtype.is_complex or (dtype.is_floating_point and dtype not in FLOAT_NAMES):
        return False
    op = getattr(torch.ops.aten, name, None) if name else None
    overloads = (getattr(op, x) for x in getattr(op, "overloads", tuple)())
    return name in _TAKEN or any(Tag.pointwise in x.tags for x in overloads)


def _cost(node: Node) -> int:
    return _CALL_COST + sum(math.prod(x.shape) for x in tensors_of(node))
