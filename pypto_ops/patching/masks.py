"""Finds the window in a mask, so that attention can skip the blocks which the mask hides.

With padding or a sliding window, transformers spells the whole mask out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from pypto_ops.planning.policy.base import MAX_ATTENTION_TILE

_NO_WINDOW = (-1, -1)


def window_around(mask: Tensor, sliding_window: int | None, user: Any) -> tuple[int, int]:
    """A `window_size` that hides only what the mask hides too.

    Looking makes the host wait for the device, so the layers of one forward pass share the answer.
    A `user` that comes again shows that another pass has begun, and the mask may have changed.
    """
    if mask.size(-2) <= MAX_ATTENTION_TILE or is_tracing(mask) or _is_capturing(mask.device):
        return _NO_WINDOW
    window = (sliding_window - 1 if sliding_window else -1, 0)
    answers = vars(mask).setdefault("_pypto_windows", {})
    if window not in answers or id(user) in answers[window][1]:
        answers[window] = _fits(mask, window[0]), set()
    fits, users = answers[window]
    users.add(id(user))
    return window if fits else _NO_WINDOW


def _is_capturing(device: torch.device) -> bool:
    return device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing()


def _fits(mask: Tensor, left: int) -> bool:
    if mask.requires_grad:
        return False
    shift = mask.size(-1) - mask.size(-2)
    visible = mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min
    outside = visible.triu(shift + 1).any()
    if left >= 0:
        outside |= visible.tril(shift - left - 1).any()
    if mask.dtype is not torch.bool:
        outside |= ~(mask == 0).any(-1).all()  # a row that is all hidden sees every key alike
    return not outside
