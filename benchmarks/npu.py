"""Each op, and a compiled model, against torch_npu on an Ascend 950."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from op_cases import Case, Function, feed_forward_case, op_cases
from report import plot

import pypto_ops
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import Layer
from pypto_ops.targets.ascend.device import require_ascend_950

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
HEAD_SIZE = 128
WARM_UP_CALLS = 5
CALLS_PER_ROUND = 20


def cases(layer: Layer) -> Iterator[Case]:
    yield from op_cases(public_ops(), layer, "npu")
    yield feed_forward_case(layer, "npu")


def baselines(case: Case, *args: Any) -> dict[str, Callable[[], Any]]:
    """torch_npu's own ops on these arguments, or eager PyTorch if it has none for the case."""
    import torch_npu

    peers = case.op.npu_peers(torch_npu, *args) if case.op and case.op.npu_peers else {}
    return peers or {"eager": functools.partial(case.eager, *args)}


def check(case: Case) -> None:
    """Every peer must compute the same thing, and ours about as well as the worst baseline."""

    def baseline(name: str) -> Function:
        return lambda *args: baselines(case, *args)[name]()

    others = {name: baseline(name) for name in baselines(case, *case.args)}
    errors = case.errors({"pypto": case.ours, **others}, torch.float32)
    worst = max(errors[name] for name in others)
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
    runs = {"pypto": functools.partial(case.ours, *case.args), **baselines(case, *case.args)}
    for run in runs.values():
        seconds_per_call(run, WARM_UP_CALLS)
    times = [
        [seconds_per_call(run, CALLS_PER_ROUND) for run in runs.values()] for _ in range(rounds)
    ]
    return dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))


def estimate(case: Case) -> str:
    """The cost model's microseconds. L2 is warm, since each call is repeated."""
    if case.op is None:
        return "-"  # a graph is compiled in another way for CPU tensors
    args = [x.cpu() if isinstance(x, torch.Tensor) else x for x in case.args]
    with pypto_ops.findings("off"), pypto_ops.profile(l2="warm", chip=chip_name()) as profile:
        case.ours(*args)
    return f"{profile.microseconds:.1f}"


def chip_name() -> str:
    if "950DT" in torch.npu.get_device_name():
        return "950DT"
    return "950PR" if pypto_ops.get_platform_info().cube_core_num == 28 else "950PR_9589"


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
    print("| Case | pypto µs | its estimate | Fastest baseline | its µs | Ratio |")
    print("|---|---:|---:|---|---:|---:|")
    ratios = {}
    for case in cases(Layer(DTYPES[args.dtype], args.tokens, args.heads * HEAD_SIZE, HEAD_SIZE)):
        seconds = measure(case, args.rounds)
        ours = seconds.pop("pypto")
        best = min(seconds, key=seconds.__getitem__)
        ratios[case.name] = ratio = seconds[best] / ours
        own, peer = f"{ours * 1e6:.1f} | {estimate(case)}", f"{best} | {seconds[best] * 1e6:.1f}"
        print(f"| {case.name} | {own} | {peer} | {ratio:.2f} |", flush=True)
    plot(ratios, title, "speed relative to the fastest torch_npu baseline", args.plot)


if __name__ == "__main__":
    with torch.no_grad():
        main()
