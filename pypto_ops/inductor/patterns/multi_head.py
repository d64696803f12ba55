"""Gives the SDPA inside `nn.MultiheadAttention` to our op, on npu tensors.

Dynamo's graph has one call for the whole module. After autograd it would be too late, since
torch_npu has by then made SDPA into a fused op of its own or, with a mask, into separate ops.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn import functional as F

from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.nodes import Unfusable, value_of
from pypto_ops.inductor.patterns import dropout
from pypto_ops.planning.attention import MAX_HEAD_SIZE

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def claim(node: Node) -> list[Node] | None:
    if node.target is not F.multi_head_attention_forward:
        return None
    bound = _SIGNATURE.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    call = types.SimpleNamespace(**bound.arguments)
    if (device := value_of(call.query).device).type != "npu":
        return None
    masks = [x for x in (call.attn_mask, call.key_padding_mask) if x is not None]
    tensors = [x for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]
    calls.check_operands(*(x for x in tensors if x not in masks))
    if call.need_weights:
        raise Unfusable("need_weights asks for the weights, so they must be stored")
    if call.training:
        bound.arguments["dropout_p"] = dropout.probability(call.dropout_p, device)
    if not guard_or_false(
        value_of(call.query).size(-1) <= MAX_HEAD_SIZE * value_of(call.num_heads)
    ):
        raise Unfusable(f"the attention kernel takes heads of at most {MAX_HEAD_SIZE} elements")
    if not all(map(calls.is_plain, masks)):
        raise Unfusable("a mask is a tensor subclass")
    for result in node.users:
        calls.check_saved(result, *masks, call.static_k, call.static_v)
    node.target, node.args, node.kwargs = multi_head_attention, bound.args, bound.kwargs
    return [node]


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    return _with_our_attention(*args, **kwargs)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool
) -> Tensor:
    if dropout_p:
        return dropout.sdpa(q, k, v, mask, is_causal, None, dropout_p)
    return torch.ops.pypto.attention(q, k, v, mask, is_causal)


def _with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of a function that sees other values for these globals."""
    scope = function.__globals__ | names
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


_with_our_attention = _with_globals(
    F.multi_head_attention_forward,
    scaled_dot_product_attention=_attention,
    # Otherwise a mode, such as a default device, would send the call back to the original.
    has_torch_function=lambda tensors: False,
)
