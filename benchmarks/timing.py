"""Times peers in turn, so that a machine's drift touches them all alike."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

_PAUSE, _MOST_PAUSES = 0.01, 500


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), "a CPU")
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def wait_for_idle_threads() -> None:
    """A runner's threads spin for a while after its last call, and would slow the next runner."""
    for _ in range(_MOST_PAUSES):
        start = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - start < _PAUSE / 4:
            return
    raise SystemExit("Threads keep spinning between calls. Is OMP_WAIT_POLICY set to ACTIVE?")


def median_seconds(peers: dict[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """Gives the peers turns for about `budget` seconds, and at least five each."""
    samples: dict[str, list[float]] = {name: [] for name in peers}
    end = time.perf_counter() + budget
    rounds = 0
    while rounds < 5 or time.perf_counter() < end:
        for name, run in peers.items():
            wait_for_idle_threads()
            _timed_calls(run, budget / 200)  # to wake its threads and fill the caches its own way
            samples[name] += _timed_calls(run, budget / 100)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _timed_calls(run: Callable[[], object], seconds: float) -> list[float]:
    """At least one."""
    marks = [time.perf_counter()]
    while marks[-1] <= marks[0] + seconds:
        run()
        marks.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(marks)]
