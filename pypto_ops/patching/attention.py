"""Attention, through transformers' `AttentionInterface` and `AttentionMaskInterface`.

There are two implementations, because transformers' own two differ in a query that sees no key, as
a padding token may. "pypto" gives it zeros, as "sdpa" does, and "pypto_eager" averages the values.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pypto_ops.patching.classes import original_class, original_forward
from pypto_ops.patching.products import suits_attention
from pypto_ops.patching.report import Left

NAMES = {"sdpa": "pypto", "eager": "pypto_eager"}
_COMPARES_NAMES = re.compile(r"_attn_implementation\s+(==|!=|in|not in)\s+[(\[{]?[\"']")


class _Band(NamedTuple):
    """A mask as a window and the padding of the keys. Attention then skips the hidden blocks."""

    window_size: tuple[int, int]
    padding: Tensor | None
    version: int  # of the mask, which a model may go on to change


def _with_band(make_mask: Callable[..., Any], **options: Any) -> Any:
    """The mask that the model expects, and as its attribute a `_Band`, if one says the same."""
    mask = make_mask(**options)
    if mask is None or torch.compiler.is_compiling():
        return mask
    function, size = options.get("mask_function"), options.get("local_size")
    q_offset, kv_offset = options.get("q_offset"), options.get("kv_offset", 0)
    queries, keys = mask.shape[-2:]
    if not (type(q_offset) is type(kv_offset) is int and q_offset + queries == kv_offset + keys):
        return mask  # the last query is not at the last key
    if function is masking_utils.causal_mask_function:
        left = -1
    elif size and _is_same(function, masking_utils.sliding_window_causal_mask_function(size)):
        left = size - 1
    else:
        return mask
    padding = masking_utils.prepare_padding_mask(options.get("attention_mask"), keys, kv_offset)
    if padding is not None:
        if mask.dtype is not torch.bool:
            return mask  # under it, a padding token sees all keys alike
        padding = padding[:, None, None, kv_offset : kv_offset + keys]
    mask._pypto_band = _Band((left, 0), padding, _version(mask))
    return mask


def _version(mask: Tensor) -> int:
    return 0 if mask.is_inference() else mask._version


def _is_same(a: Any, b: Any) -> bool:
    """Whether two closures have the same code and hold the same values."""
    if inspect.isfunction(a) and inspect.isfunction(b):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _is_same(*cells)
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) is type(b) is int and a == b


def _attend(
    is_eager: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    mask, bias = attention_mask, options.get("position_bias")
    wants_weights = is_eager and options.get("output_attentions")
    if wants_weights or not suits_attention(query, key, value):
        scope = original_forward(module).__globals__
        original = scope["eager_attention_forward"] if is_eager else sdpa_attention_forward
        return original(module, query, key, value, mask, **options)

    is_causal = False
    if mask is None and not is_eager and query.size(2) > 1:
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    window_size = (-1, -1)
    band = None if torch.compiler.is_compiling() else getattr(mask, "_pypto_band", None)
    if (
        band
        and mask is not None
        and band.version == _version(mask)
        and mask.shape[-2:] == (query.size(2), key.size(2))
    ):
        window_size, mask = band.window_size, band.padding
    if bias is not None:
        mask = bias if mask is None else _with_bias(mask, bias)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        mask = mask.float()
    sinks = options.get("s_aux", options.get("sinks"))
    out = torch.ops.pypto.attention.default(
        query,
        key,
        value,
        mask,
        is_causal,
        options.get("scaling"),
        window_size=window_size,
        softcap=options.get("softcap"),
        sinks=sinks,
        dropout_p=options.get("dropout", 0.0) if module.training or not is_eager else 0.0,
    )
    return out.transpose(1, 2), None


def _with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    return (
        bias.where(mask, torch.finfo(bias.dtype).min) if mask.dtype is torch.bool else bias + mask
    )


def uses_interface(module: nn.Module) -> bool:
    code = getattr(original_forward(module), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def check(module: nn.Module, owner: Any) -> None:
    """`owner` is the nearest `PreTrainedModel` around the module."""
    config = getattr(module, "config", None)
    name = getattr(config, "_attn_implementation", None)
    if name in NAMES.values():
        return
    if name not in NAMES:
        raise Left(f"its attention implementation is {name!r}, and not 'sdpa' or 'eager'")
    if getattr(config, "output_attentions", False):
        raise Left("its config asks for the attention weights")
    # With either flag, a model says that its arguments to the interface mean what they usually do.
    if not any(
        getattr(owner, flag, False) for flag in ("_supports_sdpa", "_supports_attention_backend")
    ):
        raise Left("its model supports no attention but its own")
    if _compares_names(original_class(module).__module__):
        raise Left("its model's code depends on the name of the attention implementation")


@functools.cache
def _compares_names(module_name: str) -> bool:
    try:
        return bool(_COMPARES_NAMES.search(inspect.getsource(sys.modules[module_name])))
    except (OSError, TypeError):  # there is no source
        return True


for _theirs, _ours in NAMES.items():
    AttentionInterface.register(_ours, functools.partial(_attend, _theirs == "eager"))
    _make_mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[_theirs]
    AttentionMaskInterface.register(_ours, functools.partial(_with_band, _make_mask))
