"""Runs a model's own code on small random tensors, to learn what it computes."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.patching.classes import original_class


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """The probes are the same every time, and the user's random numbers are not disturbed."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
        contextlib.ExitStack() as undo,
    ):
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def bare_copy(module: nn.Module, **members: Any) -> nn.Module:
    """The module as it was written, with some members replaced, such as `_parameters`."""
    result = object.__new__(original_class(module))
    vars(result).update(
        {name: copy.copy(x) if type(x) is dict else x for name, x in vars(module).items()}
    )
    vars(result).update(members)
    return result


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """None if the function does not take such arguments."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def agree(theirs: Any, ours: Any) -> bool:
    """Equal but for fp32's rounding."""
    return (
        isinstance(theirs, Tensor)
        and isinstance(ours, Tensor)
        and (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        and bool((theirs - ours).abs().max() <= 1e-5 * ours.abs().max())
    )
