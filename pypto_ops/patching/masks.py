"""Finds the window in a mask, so that attention can skip the blocks which the mask hides.

With padding or a sliding window, transformers spells the whole mask out.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from pypto_ops.planning.policy.base import MAX_ATTENTION_TILE

_NO_WINDOW = (-1, -1)


class Turn(NamedTuple):
    """An attention module's place in its model."""

    model: object
    number: int


def window_around(mask: Tensor, sliding_window: int | None, turn: Turn) -> tuple[int, int]:
    """A `window_size` that hides only what the mask hides too.

    Looking makes the host wait for the device, so a later layer of the same forward pass takes the
    answer from an earlier one.
    """
    if is_tracing(mask) or mask.size(-2) <= MAX_ATTENTION_TILE or _is_capturing(mask.device):
        return _NO_WINDOW
    window = (sliding_window - 1 if sliding_window else -1, 0)
    state = turn.model, None if mask.is_inference() else mask._version
    answers = vars(mask).setdefault("_pypto_windows", {})
    last_state, last_number, fits = answers.get(window, (None, 0, False))
    if last_state != state or last_number >= turn.number:
        fits = _fits(mask, window[0])
    answers[window] = state, turn.number, fits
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
