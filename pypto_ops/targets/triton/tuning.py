"""Chooses among ways to do one piece of work by timing them, once for each kind of GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from pypto_ops._torch import cuda_sleep
from pypto_ops.targets.cache import cache_key, store_choice, stored_choice

_Option = TypeVar("_Option")
# A launch of fewer blocks than this takes too little time to be worth tuning.
MIN_TUNED_BLOCKS = 32
_REPEATS = 5
# The GPU idles for about a millisecond first, so that it never waits for Python's launches.
_HEAD_START_CYCLES = 2_000_000
_chosen: dict[str, int] = {}


def trials(
    work: object, options: Sequence[_Option], device: torch.device
) -> Iterator[tuple[_Option, bool]]:
    """Options, each of which the caller runs before it takes the next. The last one is to be kept.

    Each comes with whether the choice is final. It is the first option, and not final, while
    nothing can be timed. `work` is what the choice is remembered by, on disk too.
    """
    if len(options) == 1 or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield options[0], True
        return
    key = cache_key(work, options, _gpu_name(device))
    if key not in _chosen and (stored := stored_choice(key)) in range(len(options)):
        _chosen[key] = stored
    if key in _chosen:
        yield options[_chosen[key]], True
        return
    if _is_capturing(device):
        yield options[0], False
        return
    times: list[float] = []
    for option in options:
        yield option, False  # to compile it
        with _timed(device, times):
            for _ in range(_REPEATS):
                yield option, False
    _chosen[key] = times.index(min(times))
    store_choice(key, _chosen[key])
    yield options[_chosen[key]], True


@functools.cache
def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _timed(device: torch.device, times: list[float]) -> Iterator[None]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        cuda_sleep(_HEAD_START_CYCLES)
        start.record()
        yield
        end.record()
    end.synchronize()
    times.append(start.elapsed_time(end))
