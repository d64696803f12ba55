"""The triton target against cuBLAS, SDPA, eager PyTorch and Inductor, on an NVIDIA GPU."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator

import torch
from op_cases import Case, feed_forward_case, op_cases

from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import Layer, vector_ops

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
HEAD_SIZE = 128


def cases(layer: Layer) -> Iterator[Case]:
    for case in op_cases(public_ops(), layer, DEVICE):
        # The reference of a quantized op works in fp32, which would be no fair peer. Triton
        # refuses `varlen_attention`.
        if case.op and "quant" not in case.op.name and case.op.name != "varlen_attention":
            yield case
    yield feed_forward_case(layer, DEVICE)


def milliseconds(run: Callable[[], object]) -> float:
    """The GPU's own time for a call, with its L2 cache cleared before each."""
    from triton.testing import do_bench

    return do_bench(run, return_mode="median")


def measure(case: Case, rounds: int) -> dict[str, float]:
    """Median milliseconds by peer. Peers take turns, so that drift touches them all alike."""
    peers = {"pypto": case.ours, "eager": case.eager}
    peers["Inductor"] = torch.compile(lambda *args: case.eager(*args), dynamic=False)
    errors = case.errors(peers, torch.float32)
    if not errors["pypto"] <= 2 * errors["eager"]:
        raise SystemExit(f"wrong result for {case.name}; the relative errors are {errors}")
    runs = {name: functools.partial(run, *case.args) for name, run in peers.items()}
    if case.op and case.op.name in vector_ops():
        # Memory bandwidth is its limit, so a copy that moves as many bytes in all is the ideal.
        read = [x for at, x in enumerate(case.args) if at not in case.op.written]
        moved = sum(x.nbytes for x in (*read, *case.results(case.ours)) if torch.is_tensor(x))
        source, destination = torch.empty(2, moved // 32 * 16, dtype=torch.uint8, device=DEVICE)
        runs["copy"] = functools.partial(destination.copy_, source)
    times = [[milliseconds(run) for run in runs.values()] for _ in range(rounds)]
    return dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=32, help="of 128 elements each")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.tokens, args.heads, args.rounds) < 1:
        parser.error("--tokens, --heads and --rounds must be positive")
    if DEVICE == "cuda" and not torch.cuda.is_available():
        raise SystemExit("Nothing was measured: PyTorch sees no GPU")

    torch.manual_seed(0)
    sizes = f"{args.dtype}, {args.tokens} tokens, {args.heads} heads"
    print(f"{torch.cuda.get_device_name()}, {sizes}, torch {torch.__version__}\n")
    print(
        "| Case | pypto µs | Over eager | Over Inductor | Over a copy |\n|---|---:|---:|---:|---:|"
    )
    torch._dynamo.config.recompile_limit = 64  # one function serves every case
    for case in cases(Layer(DTYPES[args.dtype], args.tokens, args.heads * HEAD_SIZE, HEAD_SIZE)):
        times = measure(case, args.rounds)
        ratios = (
            f"{times[peer] / times['pypto']:.2f}" if peer in times else ""
            for peer in ("eager", "Inductor", "copy")
        )
        print(f"| {case.name} | {times['pypto'] * 1e3:.1f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
