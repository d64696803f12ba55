"""Times peers in turn, so that a machine's drift touches them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), "a CPU")
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def median_seconds(peers: dict[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """Runs rounds for about `budget` seconds, and at least five."""
    samples: dict[str, list[float]] = {name: [] for name in peers}
    end = time.perf_counter() + budget
    rounds = 0
    while rounds < 5 or time.perf_counter() < end:
        for name, run in peers.items():
            run()  # each peer is timed with the caches as it leaves them, not as another does
            start = time.perf_counter()
            run()
            samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}
