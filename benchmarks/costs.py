"""What the backend costs besides run time: the first compile, and memory."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import workloads
from report import DTYPES, progress
from timing import describe_machine


def in_new_process(function: Callable[..., float], *args: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@torch.no_grad()
def first_call_seconds(backend: str) -> float:
    work = workloads.load("distilbert", torch.float32)
    start = time.perf_counter()
    work.run(torch.compile(work.model, backend=backend))
    return time.perf_counter() - start


def compile_times(backend: str) -> tuple[float, float]:
    """With empty caches, and then with those that this left."""
    with tempfile.TemporaryDirectory() as folder:
        saved = os.environ.copy()
        # Inductor keeps its precompiled headers under TMPDIR.
        os.environ.update(PYPTO_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
        cold, warm = (in_new_process(first_call_seconds, backend) for _ in range(2))
        os.environ.clear()
        os.environ.update(saved)
    return cold, warm


@torch.no_grad()
def peak_mebibytes(name: str, dtype: str, backend: str | None) -> float:
    """The whole process's, while the model runs. The compiler's own modules and graphs count."""
    work = workloads.load(name, DTYPES[dtype])
    model = torch.compile(work.model, backend=backend, dynamic=False) if backend else work.model
    work.run(model)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    for _ in range(3):
        work.run(model)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    args = parser.parse_args()
    print(f"{describe_machine()}\n\n| First call of distilbert | cold (s) | warm (s) |")
    print("|---|---:|---:|")
    for backend in ("pypto", "inductor"):
        cold, warm = compile_times(backend)
        print(f"| {backend} | {cold:.1f} | {warm:.1f} |", flush=True)
    print("\n| Peak memory | pypto (MiB) | eager | Inductor | over eager | over Inductor |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, dtype in progress(itertools.product(args.models, args.dtypes)):
        backends = ("pypto", None, "inductor")
        ours, eager, inductor = (in_new_process(peak_mebibytes, name, dtype, x) for x in backends)
        cells = f"{ours:.0f} | {eager:.0f} | {inductor:.0f}"
        cells += f" | {ours / eager:.2f} | {ours / inductor:.2f}"
        print(f"| {name}, {dtype} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
