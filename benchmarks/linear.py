"""`torch.ops.pypto.linear` against eager and oneDNN, on the shapes of transformer layers."""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
from timing import describe_machine, median_seconds
from tqdm import tqdm

import pypto_ops  # noqa: F401

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# (K, N): BERT-base's three layers, SmolLM2-135M's two, and a 1024-wide model's first.
LAYERS = [(768, 768), (768, 3072), (3072, 768), (576, 1536), (1536, 576), (1024, 4096)]
ROWS = [128, 197, 512, 2048]


def peers_for(
    x: torch.Tensor, w: torch.Tensor, b: torch.Tensor
) -> dict[str, Callable[[], torch.Tensor]]:
    peers = {
        "pypto": lambda: torch.ops.pypto.linear(x, w, b),
        "eager": lambda: torch.nn.functional.linear(x, w, b),
    }
    has_onednn = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    if has_onednn.get(x.dtype, True):
        peers["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, w, b, "none", [], "")
    return peers


def measure(dtype: torch.dtype, m: int, k: int, n: int, budget: float) -> dict[str, float]:
    """GFLOP/s by peer."""
    x, w, b = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
    peers = peers_for(x, w, b)
    exact = x.double() @ w.double().T + b.double()
    errors = {name: (run() - exact).norm() for name, run in peers.items()}
    if not errors["pypto"] <= 2 * errors["eager"]:
        raise SystemExit(f"wrong result at M={m}, K={k}, N={n}: {errors}")
    return {name: 2e-9 * m * n * k / t for name, t in median_seconds(peers, budget).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, metavar="M")
    parser.add_argument("--seconds", type=float, default=1.0, help="per shape")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(describe_machine())

    for name in args.dtypes:
        print(f"\n| {name}: M | K | N | pypto GFLOP/s | eager | oneDNN | ratio to the faster |")
        print("|---:" * 7 + "|")
        ratios = []
        for m, (k, n) in tqdm(
            list(itertools.product(args.rows, LAYERS)), leave=False, disable=None
        ):
            rates = measure(DTYPES[name], m, k, n, args.seconds)
            ours = rates.pop("pypto")
            ratios.append(ours / max(rates.values()))
            onednn = f"{rates['oneDNN']:.0f}" if "oneDNN" in rates else "unsupported"
            cells = (m, k, n, round(ours), round(rates["eager"]), onednn, f"{ratios[-1]:.2f}")
            tqdm.write(f"| {' | '.join(map(str, cells))} |")
        mean = statistics.geometric_mean(ratios)
        print(f"\n{name}: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
