"""The vector ops against eager and Inductor, on the shapes of transformer layers."""

from __future__ import annotations

import functools
import math

import torch
from op_cases import Case, Function, op_cases
from report import DTYPES, Report, options, progress
from timing import median_seconds
from torch._inductor.exc import InductorError

from pypto_ops.registry.samples import Layer, vector_ops

SIZES = [(128, 576), (197, 768), (2048, 1024)]  # tokens and width
CALLS = 1000


def measure(case: Case, budget: float) -> dict[str, float]:
    functions = {"pypto": case.ours, "eager": case.eager}
    errors = case.errors(functions, torch.float64)
    if not errors["pypto"] <= 2 * errors["eager"]:
        raise SystemExit(f"wrong result for {case.name}; the relative errors are {errors}")
    torch.compiler.reset()
    functions["Inductor"] = torch.compile(case.eager, dynamic=False)
    peers = {peer: functools.partial(run, *case.args) for peer, run in functions.items()}
    try:
        peers["Inductor"]()
    except InductorError:  # it lacks some dtypes, such as that of MX scales
        del peers["Inductor"]
        return median_seconds(peers, budget) | {"Inductor": math.inf}
    return median_seconds(peers, budget)


def call_overhead(budget: float) -> str:
    x, y = torch.randn(16), torch.randn(16)

    def repeat(add: Function) -> None:
        for _ in range(CALLS):
            add(x, y)

    peers = {"pypto": lambda: repeat(torch.ops.pypto.add), "eager": lambda: repeat(torch.add)}
    ours, eager = (1e6 * time / CALLS for time in median_seconds(peers, budget).values())
    return f"\nA 16-element add: {ours:.1f} µs, {ours / eager:.1f}x the time of torch.add"


def main() -> None:
    args = options(__doc__, seconds=0.4).parse_args()
    torch.manual_seed(0)
    report = Report()
    for dtype in args.dtypes:
        report.begin(dtype, ["eager", "Inductor"])
        for tokens, width in SIZES:
            layer = Layer(DTYPES[dtype], tokens, width, expansion=4)
            for case in progress(op_cases(vector_ops(), layer, "cpu")):
                title = f"{case.name}, {tokens} tokens of {width}"
                report.add(title, measure(case, args.seconds), dtype)
        report.end()
    report.say(call_overhead(args.seconds))
    report.save(args.out)


if __name__ == "__main__":
    main()
