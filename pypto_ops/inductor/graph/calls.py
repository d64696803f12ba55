"""Reads graphs from before autograd, where one op has many spellings and may work in place.

Dynamo's graphs call `torch.add`, `operator.iadd` or the method `add_`, and exported ones
`aten.add.Tensor`. Here all of those are named `add`.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops._torch import FakeTensor, OpOverload, tree_leaves
from pypto_ops.generate.spec import FLOAT_NAMES
from pypto_ops.inductor.graph.fake_values import is_stale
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
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    "nll_loss_nd": "nll_loss",
    "cross_entropy_loss": "cross_entropy",
    "iadd": "add",
    "imul": "mul",
}
# Where PyTorch's own op cannot be compiled, `transformers` calls this one.
_GROUPED_MM = ("transformers.grouped_mm_fallback", "transformers.grouped_mm_fallback.default")
# From torch 2.14 on, Dynamo calls these for the properties `mT`, `T`, `mH` and `H`.
_TRANSPOSES = tuple(getattr(torch.ops.aten, x) for x in ("mT", "numpy_T", "mH", "matrix_H"))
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
    elif str(target) in _GROUPED_MM:
        name = "_grouped_mm"
    elif isinstance(target, OpOverload):
        name = target.overloadpacket.__name__ if target.namespace == "aten" else ""
    else:
        name = target.__name__ if getattr(target, "__module__", None) in _MODULES else ""
    name = name.removesuffix("_")
    return _SYNONYMS.get(name, name)


def function_of(node: Node) -> Any:
    return getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target


def only_user(node: Node) -> Node | None:
    """The node's one user, if it has one. Those that read no data are not counted."""
    users = [x for x in node.users if _reads_data(x, node)]
    return users[0] if len(users) == 1 else None


def _reads_data(user: Node, node: Node) -> bool:
    if name_of(user) == "to":  # as in `x.type_as(node)`
        return user.args[0] is node
    return name_of(user) not in ("size", "sym_size")


def is_in_place(node: Node) -> bool:
    return bool(node.args) and value_of(node) is value_of(node.args[0])


def is_forward_mode(node: Node) -> bool:
    return getattr(node.target, "__name__", "") in _FORWARD_MODE


def is_cast(node: Any) -> bool:
    """Whether the node casts between float dtypes, and stays on one device."""
    if name_of(node) != "to" or not is_plain(node) or not is_plain(node.args[0]):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return before.device == after.device and {before.dtype, after.dtype} <= FLOAT_NAMES.keys()


def widens(node: Any) -> bool:
    """Whether the node is a cast that changes no value."""
    return is_cast(node) and value_of(node).dtype in (torch.float32, value_of(node.args[0]).dtype)


def operand_beside(name: str, node: Any, known: Any) -> Any:
    """The other operand, if the node is this binary op, has `known` as one, and is not in place."""
    if name_of(node) != name or len(node.args) != 2 or node.kwargs or is_in_place(node):
        return None
    first, second = node.args
    return second if first is known else first if second is known else None


def last_axis_slice(node: Any) -> tuple[Any, Any, Any] | None:
    """The start, stop and step, if the node slices a tensor's last axis and does nothing else."""
    if name_of(node) not in ("getitem", "slice") or not is_plain(node.args[0]):
        return None
    if name_of(node) == "slice":
        is_last = is_last_axis(argument(node, 1, "dim", 0), node)
        part = slice(*(argument(node, *x) for x in enumerate(("start", "end", "step"), 2)))
    else:
        index = node.args[1]
        *leading, part = index if isinstance(index, tuple) and index else [index]
        is_last = ... in leading or len(leading) == value_of(node).dim() - 1
        is_last &= all(x is ... or x == slice(None) for x in leading)
    if not (is_last and isinstance(part, slice)):
        return None
    return part.start or 0, None if part.stop == sys.maxsize else part.stop, part.step or 1


def is_plain(node: Any) -> bool:
    """A tensor of no subclass, such as DTensor, under no transform, such as vmap, and not stale."""
    value = value_of(node)
    return type(value) is FakeTensor and value.layout is torch.strided and not is_stale(node)


def check_operands(*nodes: Node) -> None:
    for node in nodes:
        if is_stale(node):
            raise Unfusable(f"{node} is reshaped or detached in place")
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
    for x in tensors if value_of(result).requires_grad else ():
        if node := first_change([x], result):
            raise Unfusable(f"{node} may change {x} before the backward pass")


def first_change(tensors: Collection[Node], start: Node, end: Node | None = None) -> Node | None:
    """The first node between `start` and `end` that may change one of these tensors."""
    written, node = [x for x in tensors if may_be_written(value_of(x))], start
    while written and (node := node.next) is not end and node.op != "output":
        is_touched = any(share_memory(x, y) for x in written for y in node.all_input_nodes)
        if is_touched and may_have_effects(node):
            return node
    return None


def users_of_memory(*nodes: Node) -> set[Node]:
    """The nodes that take one of these tensors, or a view that the graph makes of one."""
    views, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        new = [x for x in node.users if x not in views and share_memory(x, node)]
        views.update(new)
        pending += new
    return {user for node in views for user in node.users}


def may_be_overwritten(node: Node) -> bool:
    """Whether this new tensor may be changed later, by the graph or by its caller."""
    return any(x.op == "output" or may_have_effects(x) for x in users_of_memory(node))


def is_last_axis(axis: Any, node: Node) -> bool:
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    rank = value_of(node).dim()
    return rank > 0 and axes in ([-1], [rank - 1])


def is_inactive_dropout(node: Node) -> bool:
    training = argument(node, 2, "training", node.kwargs.get("train", True))
    return name_of(node) == "dropout" and (argument(node, 1, "p", 0.5) == 0 or training is False)


def check_nothing_changes(nodes: Collection[Node]) -> None:
    """One op will replace these nodes at the last one, so nothing between them may mutate."""
    if node := first_effect(nodes):
        raise Unfusable(f"{node}, in the midst of it, may change a tensor or a mode")


def first_effect(nodes: Collection[Node]) -> Node | None:
    """The first other node in the midst of these that may change a tensor or a mode."""
    node, last = min(nodes), max(nodes)
    while (node := node.next) < last:
        if node not in nodes and may_have_effects(node):
            return node
    return None


def may_have_effects(node: Node) -> bool:
    value, name = value_of(node), name_of(node)
    if value is None or any(part in name for part in _UPDATE_STATISTICS):
        return True
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    sources = tree_leaves([value_of(source) for source in node.all_input_nodes])
    tensors = [x for x in sources if isinstance(x, torch.Tensor)]
    if not tensors or node.target in (getattr, operator.getitem, *_TRANSPOSES):
        return False
    if name in ("to", "contiguous") or is_inactive_dropout(node):
        return False
    # PyTorch's in-place functions return the tensor that they change. Others' may do anything.
    return not name or any(result is x for result in tree_leaves(value) for x in tensors)
