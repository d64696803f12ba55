"""`attention` against eager SDPA, and its FLOP rate against that of our own `linear`."""

from __future__ import annotations

import itertools

import torch
from report import DTYPES, Report, options, progress, require_match
from timing import median_seconds
from torch.nn.functional import scaled_dot_product_attention as sdpa

import pypto_ops  # noqa: F401

ops = torch.ops.pypto
LENGTHS = [128, 197, 512, 1024, 4096]
HEADS = [(12, 64), (8, 128)]  # how many, and how wide
CUBE = 2048


def measure(
    shape: tuple[int, ...], causal: bool, dtype: torch.dtype, budget: float
) -> dict[str, float]:
    q, k, v = (torch.randn(shape).to(dtype) for _ in range(3))
    x = torch.randn(CUBE, CUBE).to(dtype)
    peers = {
        "pypto": lambda: ops.attention(q, k, v, None, causal),
        "SDPA": lambda: sdpa(q, k, v, is_causal=causal),
    }
    exact = sdpa(*(t[:, :1].double() for t in (q, k, v)), is_causal=causal)
    require_match(f"attention at {shape}", *(run()[:, :1] for run in peers.values()), exact)
    if shape[2] >= 1024:
        peers["linear"] = lambda: ops.linear(x, x)
    return median_seconds(peers, budget)


def main() -> None:
    args = options(__doc__, seconds=0.5).parse_args()
    torch.manual_seed(0)
    report = Report()
    for name in args.dtypes:
        report.begin(name, ["SDPA"])
        shares = []
        for length, (heads, size), causal in progress(
            itertools.product(LENGTHS, HEADS, (False, True))
        ):
            seconds = measure((1, heads, length, size), causal, DTYPES[name], args.seconds)
            if linear := seconds.pop("linear", None):
                work = (2 if causal else 4) * heads * length**2 * size  # hidden keys do not count
                shares.append(work / seconds["pypto"] / (2 * CUBE**3 / linear))
            report.add(f"S = {length}, {heads} heads of {size}{', causal' * causal}", seconds, name)
        report.end()
        report.say(f"From S = 1024: {min(shares):.0%} to {max(shares):.0%} of linear's FLOP rate")
    report.save(args.out)


if __name__ == "__main__":
    with torch.no_grad():
        main()
