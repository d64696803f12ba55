"""Plans one of our ops' nodes while compiling, for `explain`."""

from __future__ import annotations

from typing import Any

from torch import SymFloat, SymInt, Tensor
from torch.fx import Node, map_arg

from pypto_ops._torch import tree_leaves
from pypto_ops.inductor.graph.nodes import value_of
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.plan import Launch
from pypto_ops.runtime.selection import target_for


def launches_of(call: Node) -> list[Launch]:
    """Empty if a size or a number is symbolic."""
    arguments: Any = map_arg(call.args, value_of)
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    numbers = [*tree_leaves(arguments), *(n for x in tensors for n in (*x.shape, *x.stride()))]
    if any(isinstance(x, SymInt | SymFloat) for x in numbers):
        return []
    op = next(op for op in OPS.values() if op.overload is call.target)
    return make_plan(op, arguments, target_for(tensors[0].device.type)).launches


def tiling_of(call: Node) -> Any:
    return next((launch.args[-1] for launch in launches_of(call)), None)
