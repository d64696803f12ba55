"""The triton target against cuBLAS, SDPA, eager PyTorch and Inductor, on an NVIDIA GPU."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from npu_cases import HEAD_SIZE, feed_forward, rms_norm, rope
from torch import Tensor

import pypto_ops  # noqa: F401

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Function = Callable[..., Tensor]


class Case(NamedTuple):
    name: str
    ours: Function
    eager: Function
    args: tuple[Tensor, ...]
    is_streaming: bool = False  # whether memory bandwidth is its limit


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def cases(dtype: torch.dtype, tokens: int, heads: int) -> Iterator[Case]:
    def randn(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=DEVICE) * scale).to(dtype)

    ops, width = torch.ops.pypto, heads * HEAD_SIZE
    x, y, row = randn(tokens, width), randn(tokens, width), randn(width)
    matrix = randn(width, width, scale=width**-0.5)
    yield Case("linear (cuBLAS)", ops.linear, F.linear, (x, matrix))
    yield Case(
        "linear, GELU and residual",
        lambda x, w, b, y: ops.linear(x, w, b, "gelu", y),
        lambda x, w, b, y: F.gelu(F.linear(x, w, b)) + y,
        (x, matrix, row, y),
    )
    qkv = tuple(randn(1, heads, tokens, HEAD_SIZE) for _ in range(3))
    yield Case("attention (SDPA)", ops.attention, F.scaled_dot_product_attention, qkv)
    yield Case("causal attention (SDPA)", lambda *qkv: ops.attention(*qkv, None, True), causal, qkv)

    tables = randn(tokens, HEAD_SIZE), randn(tokens, HEAD_SIZE)
    yield Case("add", ops.add, torch.add, (x, y), True)
    yield Case("swiglu", ops.swiglu, lambda gate, up: F.silu(gate) * up, (x, y), True)
    yield Case("rope", ops.rope, rope, (qkv[0], *tables), True)
    yield Case("softmax", ops.softmax, lambda x: x.softmax(-1), (x,), True)
    yield Case("rms_norm", ops.rms_norm, rms_norm, (x, row), True)
    yield Case(
        "layer_norm",
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        (x, row, row),
        True,
    )

    gate, up = (randn(3 * width, width, scale=width**-0.5) for _ in range(2))
    down = randn(width, 3 * width, scale=(3 * width) ** -0.5)
    compiled = torch.compile(feed_forward, backend="pypto", dynamic=False)
    yield Case("compiled feed-forward block", compiled, feed_forward, (x, row, gate, up, down))


def milliseconds(run: Callable[[], object]) -> float:
    """The GPU's own time for a call, with its L2 cache cleared before each."""
    from triton.testing import do_bench

    return do_bench(run, return_mode="median")


def measure(case: Case, rounds: int) -> dict[str, float]:
    """Median milliseconds by peer. Peers take turns, so that drift touches them all alike."""
    peers = {"pypto": case.ours, "eager": case.eager}
    peers["Inductor"] = torch.compile(lambda *args: case.eager(*args), dynamic=False)
    exact = case.eager(*(x.float() for x in case.args))
    errors = {name: float((run(*case.args) - exact).norm()) for name, run in peers.items()}
    if not errors["pypto"] <= 2 * errors["eager"]:
        raise SystemExit(f"wrong result for {case.name}; the errors are {errors}")
    runs = {name: functools.partial(run, *case.args) for name, run in peers.items()}
    if case.is_streaming:
        # A copy that reads and writes as many bytes in all as the op must.
        moved = sum(x.nbytes for x in (*case.args, case.ours(*case.args)))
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
    for case in cases(DTYPES[args.dtype], args.tokens, args.heads):
        times = measure(case, args.rounds)
        ratios = (
            f"{times[peer] / times['pypto']:.2f}" if peer in times else ""
            for peer in ("eager", "Inductor", "copy")
        )
        print(f"| {case.name} | {times['pypto'] * 1e3:.1f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
