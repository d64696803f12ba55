"""Attention, through an `AttentionInterface` that only the patched modules see.

The config keeps its implementation's name, because models make their masks according to it. Ours
stands in for "sdpa" and for "eager", and follows each where they differ: for a query that sees no
key, as a padding token may, the first gives zeros and the second the mean of the values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.output_capturing import _active_collector

from pypto_ops.patching.classes import WithGlobals, add_mixin, original_forward
from pypto_ops.patching.masks import Turn, window_around
from pypto_ops.patching.products import suits_attention
from pypto_ops.patching.report import Left

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# With either flag, a model says that its arguments to the interface mean what they usually do.
_FLAGS = ("_supports_sdpa", "_supports_attention_backend")


class _Interface(AttentionInterface):
    def __init__(self, original: AttentionInterface, package: str):
        super().__init__()
        self._original, self._package = original, package

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        theirs = self._original.get_interface(name, default)
        # A user may have put another function in the place of the model's eager attention.
        is_own = getattr(default, "__module__", "").startswith(self._package)
        is_known = theirs is sdpa_attention_forward or (theirs is default and is_own)
        return functools.partial(_attend, theirs) if is_known else theirs


class Attention(WithGlobals):
    @staticmethod
    def changed_globals(forward: Any) -> dict[str, Any]:
        scope = forward.__globals__
        return {_INTERFACE: _Interface(scope[_INTERFACE], scope["__package__"] or "")}


def _attend(
    theirs: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *others: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    mask, is_eager = attention_mask, theirs is not sdpa_attention_forward
    # Some models collect the weights by hooks, and pass no keyword.
    wants_weights = is_eager and (
        options.get("output_attentions")
        or any("attentions" in name for name in _active_collector.get() or ())
    )
    if others or wants_weights or not suits_attention(query, key, value):
        return theirs(module, query, key, value, mask, *others, **options)

    is_causal, window_size = options.get("is_causal"), (-1, -1)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if (bias := options.get("position_bias")) is not None:
        mask = bias if mask is None else _with_bias(mask, bias)
    elif mask is not None and is_causal and mask.shape[-2:] == (query.size(2), key.size(2)):
        window_size = window_around(mask, options.get("sliding_window"), module._pypto_turn)
    device = query.device.type
    if torch.is_autocast_enabled(device):
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    # Autocast would round a mask's lowest value to -inf.
    with torch.autocast(device, enabled=False):
        out = torch.ops.pypto.attention.default(
            query,
            key,
            value,
            None if mask is None else _for_fp32_scores(mask, query.dtype),
            bool(is_causal and attention_mask is None and not is_eager and query.size(2) > 1),
            options.get("scaling"),
            window_size=window_size,
            softcap=options.get("softcap"),
            sinks=options.get("s_aux", options.get("sinks")),
            dropout_p=options.get("dropout", 0.0) if module.training or not is_eager else 0.0,
        )
    return out.transpose(1, 2), None


def _for_fp32_scores(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A dtype's lowest value must swallow a score, and fp16's does so only in fp16."""
    if mask.dtype is torch.float16:
        is_lowest = mask == torch.finfo(mask.dtype).min
        return mask.float().masked_fill(is_lowest, torch.finfo(torch.float32).min)
    return mask if mask.dtype in (torch.bool, dtype) else mask.float()


def _with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    lowest = torch.finfo(bias.dtype).min
    return bias.where(mask, lowest) if mask.dtype is torch.bool else bias + mask


def patch_attention(module: nn.Module, owner: Any, turn: Turn) -> list[str]:
    """`owner` is the nearest `PreTrainedModel` around the module."""
    forward = original_forward(module)
    words = set(getattr(getattr(forward, "__code__", None), "co_names", ()))
    if not {_INTERFACE, "get_interface"} <= words:
        is_leaf = not any("Attention" in type(x).__name__ for x in module.children())
        if "Attention" in type(module).__name__ and is_leaf:
            raise Left("its attention does not go through transformers' interface")
        return []
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if name not in ("sdpa", "eager", None):
        raise Left(f"its attention implementation is {name!r}, and not 'sdpa' or 'eager'")
    if not any(getattr(owner, flag, False) for flag in _FLAGS):
        raise Left("its model supports no attention but its own")
    add_mixin(module, Attention)
    vars(module)["_pypto_turn"] = turn
    return ["attention"]
