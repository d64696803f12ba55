"""What `torch.autocast` does to an op's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pypto_ops._torch import DisableAutocast, OpOverload

# The dtype for an argument, from its name and the device type. None leaves it as it is.
Rule = Callable[[str, str], torch.dtype | None]

_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")


def lower(*names: str) -> Rule:
    """These arguments take the autocast dtype, as those of ATen's matrix products do."""
    return lambda name, device: torch.get_autocast_dtype(device) if name in names else None


def widen(*names: str) -> Rule:
    """These become fp32, as those of ATen's softmax and norms do everywhere but on a CPU."""
    return lambda name, device: torch.float32 if name in names and device != "cpu" else None


def register(library: torch.library.Library, op: OpOverload, rule: Rule) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def cast(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        device = value.device.type
        if value.dtype is torch.float64 or not torch.is_autocast_enabled(device):
            return value
        return value.to(rule(name, device) or value.dtype)

    def call(*args: Any, **keywords: Any) -> Any:
        args = tuple(map(cast, names, args))
        with DisableAutocast():
            return op(*args, **keywords)

    for key in _KEYS:
        library.impl(op, call, key)
