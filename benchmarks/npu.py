"""Each op, and a compiled model, against torch_npu on an Ascend 950."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from npu_cases import Case, cases
from report import plot

import pypto_ops
from pypto_ops.targets.ascend.device import require_ascend_950

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
WARM_UP_CALLS = 5
CALLS_PER_ROUND = 20


def check(case: Case) -> None:
    """Every peer must compute the same thing, and ours about as well as the worst baseline."""
    exact = case.reference(*(x.float() if x.is_floating_point() else x for x in case.args))
    peers = {"pypto": case.ours, **case.baselines}
    errors = {
        name: float((run(*case.args).float() - exact).norm() / exact.norm())
        for name, run in peers.items()
    }
    worst = max(errors[name] for name in case.baselines)
    if not all(error < 0.05 for error in errors.values()) or errors["pypto"] > 2 * worst:
        raise SystemExit(f"wrong result for {case.name}; the relative errors are {errors}")


def seconds_per_call(run: Callable[[], object], calls: int) -> float:
    torch.npu.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.npu.synchronize()
    return (time.perf_counter() - start) / calls


def measure(case: Case, rounds: int) -> dict[str, float]:
    """Median seconds by peer. Peers take turns, so that drift touches them all alike."""
    check(case)
    peers = {"pypto": case.ours, **case.baselines}
    runs = {name: functools.partial(run, *case.args) for name, run in peers.items()}
    for run in runs.values():
        seconds_per_call(run, WARM_UP_CALLS)
    times = [
        [seconds_per_call(run, CALLS_PER_ROUND) for run in runs.values()] for _ in range(rounds)
    ]
    return dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--heads", type=int, default=32, help="of 128 elements each")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, default=Path("npu.svg"), metavar="FILE")
    args = parser.parse_args()
    if min(args.tokens, args.heads, args.rounds) < 1:
        parser.error("--tokens, --heads and --rounds must be positive")
    try:
        require_ascend_950()
    except pypto_ops.ToolchainError as error:
        raise SystemExit(f"Nothing was measured: {error}") from None

    torch.manual_seed(0)
    title = f"{torch.npu.get_device_name()}, {args.dtype}, {args.tokens} tokens, {args.heads} heads"
    print(f"{title}, torch {torch.__version__}\n")
    print("| Case | pypto µs | Fastest baseline | its µs | Ratio |\n|---|---:|---|---:|---:|")
    ratios = {}
    for case in cases(DTYPES[args.dtype], args.tokens, args.heads):
        seconds = measure(case, args.rounds)
        ours = seconds.pop("pypto")
        best = min(seconds, key=seconds.__getitem__)
        ratios[case.name] = ratio = seconds[best] / ours
        row = f"{case.name} | {ours * 1e6:.1f} | {best} | {seconds[best] * 1e6:.1f} | {ratio:.2f}"
        print(f"| {row} |", flush=True)
    plot(ratios, title, "speed relative to the fastest torch_npu baseline", args.plot)


if __name__ == "__main__":
    with torch.no_grad():
        main()
