"""Times the autotuner's options on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pypto_ops._torch import cuda_sleep
from pypto_ops.targets import tuning

# A launch of fewer blocks than this takes too little time to be worth tuning.
MIN_TUNED_BLOCKS = 32
_REPEATS = 5
# The GPU idles for about a millisecond first, so that it never waits for Python's launches.
_HEAD_START_CYCLES = 2_000_000


def fastest(
    work: object, count: int, prepare: Callable[[int], Callable[[], object]], device: torch.device
) -> int | None:
    """The number of the fastest option, or None while a graph is captured and nothing can be timed.

    `prepare` takes an option's number, and returns what runs it.
    """
    if count == 1 or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return 0
    work = (work, _gpu_name(device))
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return tuning.remembered(work, count)
        return tuning.best_option(work, count, lambda option: _milliseconds(prepare(option)))


@functools.cache
def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def _milliseconds(run: Callable[[], object]) -> float:
    run()  # to compile it
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    cuda_sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(_REPEATS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
