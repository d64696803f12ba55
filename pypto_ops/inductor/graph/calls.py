"""Reads graphs from before autograd, where one op has many spellings and may work in place.

Dynamo's graphs call `torch.add`, `operator.iadd` or the method `add_`, and exported ones
`aten.add.Tensor`. Here all of those are named `add`.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops._torch import FakeTensor, OpOverload, tree_leaves
from pypto_ops.generate.spec import FLOAT_NAMES
from pypto_ops.inductor.graph.nodes import (
    DEVICES,
    Unfusable,
    argument,
    may_be_written,
    memory_order,
    share_memory,
    value_of,
)

_MODULES = ("torch", "torch.nn.functional", "torch._C._nn", "torch.functional", "_operator")
_SYNONYMS = {
    **dict.fromkeys(["truediv", "itruediv"], "div"),
    **dict.fromkeys(["type", "type_as", "float", "half", "bfloat16", "_to_copy"], "to"),
    **dict.fromkeys(["bmm", "mm"], "matmul"),
    "iadd": "add",
    "imul": "mul",
}
_FORWARD_MODE = ("_enter_dual_level", "_make_dual", "_unpack_dual")
# These change arguments that they do not return.
_UPDATE_STATISTICS = ("batch_norm", "instance_norm", "fake_quant", "rrelu")


def name_of(node: Any) -> str:
    """The name of the PyTorch op that the node calls, or "" for any other node."""
    if not isinstance(node, Node) or "out" in node.kwargs:
        return ""
    target: Any = node.target
    if node.op == "call_method":
        name = target
    elif isinstance(target, OpOverload):
        name = target.overloadpacket.__name__ if target.namespace == "aten" else ""
    else:
        name = target.__name__ if getattr(target, "__module__", None) in _MODULES else ""
    name = name.removesuffix("_")
    return _SYNONYMS.get(name, name)


def function_of(node: Node) -> Any:
    return getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target


def only_user(node: Node) -> Node | None:
    """The node's one user, if it has one. `x.type_as(node)` reads no data, so is not counted."""
    users = [x for x in node.users if name_of(x) != "to" or x.args[0] is node]
    return users[0] if len(users) == 1 else None


def is_forward_mode(node: Node) -> bool:
    return getattr(node.target, "__name__", "") in _FORWARD_MODE


def is_cast(node: Any) -> bool:
    """Whether the node casts between float dtypes, and stays on one device."""
    if name_of(node) != "to" or not is_plain(node) or not is_plain(node.args[0]):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return before.device == after.device and {before.dtype, after.dtype} <= FLOAT_NAMES.keys()


def is_plain(node: Any) -> bool:
    """A tensor of no subclass, such as DTensor, and under no transform, such as vmap."""
    value = value_of(node)
    return type(value) is FakeTensor and value.layout is torch.strided


def check_operands(*nodes: Node) -> None:
    for node in nodes:
        if not is_plain(node):
            raise Unfusable(f"{node} is a tensor subclass, or is under a transform")
        if (value := value_of(node)).dtype not in FLOAT_NAMES:
            raise Unfusable(f"{node} is {value.dtype}, and kernels take fp32, bf16 and fp16")
        if value.device.type not in DEVICES:
            raise Unfusable(f"no target runs on {value.device.type} tensors")
    check_sizes(*nodes)


def check_sizes(*nodes: Node) -> None:
    for node in nodes:
        if has_free_unbacked_symbols(value_of(node)):
            raise Unfusable(f"the size of {node} depends on data")


def check_result(node: Node) -> None:
    """The node's replacement must get the same strides, so those must be known and dense."""
    if memory_order(value_of(node)) is None:
        raise Unfusable(f"the layout of {node} is not known")


def check_saved(result: Node, *operands: Any) -> None:
    """Our op saves its operands for the backward pass, where eager may save copies or nothing."""
    tensors = [x for x in operands if x is not None]
    check_sizes(*tensors)
    changed = [x for x in tensors if value_of(result).requires_grad and may_be_written(value_of(x))]
    node = result
    while changed and (node := node.next).op != "output":
        for x in changed:
            if any(share_memory(x, y) for y in node.all_input_nodes) and may_have_effects(node):
                raise Unfusable(f"{node} may change {x} before the backward pass")


def is_last_axis(axis: Any, node: Node) -> bool:
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    rank = value_of(node).dim()
    return rank > 0 and axes in ([-1], [rank - 1])


def is_inactive_dropout(node: Node) -> bool:
    training = argument(node, 2, "training", node.kwargs.get("train", True))
    return name_of(node) == "dropout" and (argument(node, 1, "p", 0.5) == 0 or training is False)


def check_nothing_changes(nodes: Collection[Node]) -> None:
    """One op will replace these nodes at the last one, so nothing between them may mutate."""
    node, last = min(nodes), max(nodes)
    while (node := node.next) < last:
        if node not in nodes and may_have_effects(node):
            raise Unfusable(f"{node}, in the midst of it, may change a tensor or a mode")


def may_have_effects(node: Node) -> bool:
    value, name = value_of(node), name_of(node)
    if value is None or any(part in name for part in _UPDATE_STATISTICS):
        return True
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    sources = tree_leaves([value_of(source) for source in node.all_input_nodes])
    tensors = [x for x in sources if isinstance(x, torch.Tensor)]
    if not tensors or node.target in (getattr, operator.getitem):
        return False
    if name in ("to", "contiguous") or is_inactive_dropout(node):
        return False
    # PyTorch's in-place functions return the tensor that they change. Others' may do anything.
    return not name or any(result is x for result in tree_leaves(value) for x in tensors)
