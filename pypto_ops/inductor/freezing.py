"""`options={"freezing": True}`: weights are rearranged once, on the user's word that they stay.

On a CPU, a product reads a weight stored as [N, K] where it lies, and packs any other at each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakTensorKeyDictionary

from pypto_ops.inductor.calls import is_plain, name_of
from pypto_ops.inductor.nodes import value_of

# The position of the right operand.
_PRODUCTS = {"matmul": 1, "addmm": 2}
# By parameter, since Dynamo runs one graph for every module of a kind.
_frozen = WeakTensorKeyDictionary()


def compile_frozen(
    module: GraphModule, inputs: Sequence[Any], compile: Callable[[Sequence[Any]], Any]
) -> Any:
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    chosen = [i for i, node in enumerate(placeholders) if _gains(node, inputs[i])]
    if torch.is_grad_enabled() or not chosen:
        return compile(inputs)

    def with_frozen(args: Sequence[Any]) -> list[Any]:
        replaced = list(args)
        for i in chosen:
            if (frozen := _frozen.get(args[i])) is None:
                frozen = _frozen[args[i]] = args[i].detach().t().contiguous().t()
            replaced[i] = frozen
        return replaced

    compiled = compile(with_frozen(inputs))
    return lambda *args: compiled(*with_frozen(args))


def _gains(node: Node, value: Any) -> bool:
    if not isinstance(value, torch.nn.Parameter) or not is_plain(node):
        return False
    fake: Tensor = value_of(node)
    is_fixed = all(type(size) is int for size in fake.shape)
    return (
        is_fixed
        and value.is_cpu
        and value.dim() == 2
        and value.is_contiguous()
        and all(_is_right_operand(node, user) for user in node.users)
    )


def _is_right_operand(node: Node, user: Node) -> bool:
    positions = [i for i, arg in enumerate(user.args) if arg is node]
    return positions == [_PRODUCTS.get(name_of(user))]
