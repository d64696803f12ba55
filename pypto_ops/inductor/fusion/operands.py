"""What a kernel reads besides whole tensors: run-time scalars, and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pypto_ops.inductor.fusion import factories
from pypto_ops.inductor.graph.nodes import Inserter, Unfusable, is_one, known_equal, value_of

aten = torch.ops.aten


def is_one_number(node: Node) -> bool:
    """Strides cannot tell, since an argument's may change between calls of an exported program."""
    return all(map(is_one, value_of(factories.sources_of(node)[-1]).shape))


def is_host_scalar(node: Node, device: torch.device) -> bool:
    """Whether it is a number that a kernel on this device cannot read as it is."""
    x = value_of(node)
    if not isinstance(x, Tensor):
        return isinstance(x, torch.SymFloat)
    is_readable = x.device == device and x.dtype is not torch.float64
    return x.is_cpu and x.dim() == 0 and not x.is_complex() and not is_readable


def dtype_on_device(node: Node) -> torch.dtype:
    x = value_of(node)
    is_real = isinstance(x, torch.SymFloat) or x.is_floating_point() or x.dtype is torch.bool
    return torch.float32 if is_real else torch.int64


def on_device(node: Node, user: Node) -> Node:
    """A host scalar in a tensor on the user's device, which all of its users share.

    A fill passes the number with its launch, where a copy would wait for the device.
    """
    device = value_of(user).device
    for other in node.users:
        if other.meta.get("holds_host_scalar") and value_of(other).device == device:
            return other
    place = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    insert, options = Inserter(place, user), {"dtype": dtype_on_device(node), "device": device}
    if isinstance(value_of(node), Tensor):
        filled = insert(aten.fill.Tensor, insert(aten.empty.memory_format, [], **options), node)
    else:
        filled = insert(aten.full.default, [], node, **options)
    filled.meta["holds_host_scalar"] = True
    return filled


def covers(tensors: Sequence[Node], shape: Sequence[Any]) -> bool:
    """Whether their shapes broadcast to all of `shape`."""
    shapes = [getattr(value_of(x), "shape", ()) for x in tensors]
    return any(len(x) == len(shape) for x in shapes) and all(
        any(len(x) >= -axis and known_equal([x[axis]], [shape[axis]]) for x in shapes)
        for axis in range(-len(shape), 0)
    )


def source_of(size: Any, user: Node) -> int | tuple[Node, int | None]:
    """A plain size, or else a node before `user` that is this size or has it along some axis."""
    if isinstance(size, int):
        return size
    for node in user.graph.nodes:
        if node is user:
            break
        if isinstance(x := value_of(node), torch.SymInt) and known_equal([x], [size]):
            return node, None
        for axis, other in enumerate(x.shape if isinstance(x, Tensor) else ()):
            if known_equal([other], [size]):
                return node, axis
    raise Unfusable(f"no earlier node gives its size {size}")


def shaped_like(shape: Sequence[Any], user: Node, insert: Inserter) -> Node:
    """A tensor of one byte that has this shape, for a kernel that does not read it."""
    sizes = [
        x if isinstance(x, int) else x[0] if x[1] is None else insert(aten.sym_size.int, *x)
        for x in (source_of(size, user) for size in shape)
    ]
    options = {"dtype": torch.bool, "device": value_of(user).device}
    return insert(aten.empty_strided.default, sizes, [0] * len(sizes), **options)
