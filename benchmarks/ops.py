"""The vector ops against eager and Inductor, on the shapes of transformer layers."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from report import DTYPES, Report, options, progress, require_match
from timing import median_seconds
from torch import Tensor

import pypto_ops  # noqa: F401

ops = torch.ops.pypto
Function = Callable[..., Tensor]
Case = tuple[Function, Function, list[tuple[int, ...]]]  # ours, eager's, and the inputs' shapes
CALLS = 1000


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def cases(tokens: int, width: int) -> dict[str, Case]:
    rows, line, wide = (tokens, width), (width,), (tokens, 4 * width)
    return {
        "add": (ops.add, lambda x, y: x + y, [rows, rows]),
        "softmax": (ops.softmax, lambda x: x.softmax(-1), [rows]),
        "layer_norm": (
            ops.layer_norm,
            lambda x, w, b: F.layer_norm(x, line, w, b),
            [rows, line, line],
        ),
        "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, line, w, 1e-6), [rows, line]),
        "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up, [wide, wide]),
        "rope": (ops.rope, rope, [(1, width // 64, tokens, 64), (tokens, 64), (tokens, 64)]),
    }


def measure(name: str, case: Case, dtype: torch.dtype, budget: float) -> dict[str, float]:
    ours, eager, shapes = case
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    require_match(name, ours(*inputs), eager(*inputs), eager(*(x.double() for x in inputs)))
    torch.compiler.reset()
    functions = {"pypto": ours, "eager": eager, "Inductor": torch.compile(eager, dynamic=False)}
    peers = {peer: functools.partial(run, *inputs) for peer, run in functions.items()}
    peers["Inductor"]()
    return median_seconds(peers, budget)


def call_overhead(budget: float) -> str:
    x, y = torch.randn(16), torch.randn(16)

    def repeat(add: Function) -> None:
        for _ in range(CALLS):
            add(x, y)

    peers = {"pypto": lambda: repeat(ops.add), "eager": lambda: repeat(torch.add)}
    ours, eager = (1e6 * time / CALLS for time in median_seconds(peers, budget).values())
    return f"\nA 16-element add: {ours:.1f} µs, {ours / eager:.1f}x the time of torch.add"


def main() -> None:
    args = options(__doc__, seconds=0.4).parse_args()
    torch.manual_seed(0)
    report = Report()
    listed = {
        f"{name}, {tokens} tokens of {width}": case
        for tokens, width in ((128, 576), (197, 768), (2048, 1024))
        for name, case in cases(tokens, width).items()
    }
    for dtype in args.dtypes:
        report.begin(dtype, ["eager", "Inductor"])
        for name, case in progress(listed.items()):
            report.add(name, measure(name, case, DTYPES[dtype], args.seconds))
        report.end()
    report.say(call_overhead(args.seconds))
    report.save(args.out)


if __name__ == "__main__":
    main()
