"""Attention and the vector ops against eager, on the shapes of transformer layers."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import describe_machine, median_seconds
from tqdm import tqdm

import pypto_ops  # noqa: F401

ops = torch.ops.pypto
Function = Callable[..., torch.Tensor]
Case = tuple[Function, Function, list[tuple[int, ...]]]  # ours, eager's, and the inputs' shapes


def attention(length: int, causal: bool) -> Case:
    return (
        lambda q, k, v: ops.attention(q, k, v, None, causal),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
        [(1, 12, length, 64)] * 3,
    )


CASES: dict[str, Case] = {
    "attention, 12 heads of 64, S = 128": attention(128, causal=False),
    "attention, S = 1024": attention(1024, causal=False),
    "attention, S = 1024, causal": attention(1024, causal=True),
    "add, 16 elements": (ops.add, torch.add, [(16,)] * 2),
    "add, 2048 x 768": (ops.add, torch.add, [(2048, 768)] * 2),
    "softmax, 2048 x 1024": (ops.softmax, lambda x: x.softmax(-1), [(2048, 1024)]),
    "layer_norm, 2048 x 768": (
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [(2048, 768), (768,), (768,)],
    ),
    "rms_norm, 2048 x 768": (
        ops.rms_norm,
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        [(2048, 768), (768,)],
    ),
    "swiglu, 512 x 3072": (ops.swiglu, lambda gate, up: F.silu(gate) * up, [(512, 3072)] * 2),
}


def speed_up(case: Case, dtype: torch.dtype, budget: float) -> float:
    ours, eager, shapes = case
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    exact = eager(*(x.double() for x in inputs))
    errors = [(function(*inputs) - exact).norm() for function in (ours, eager)]
    if not errors[0] <= 2 * errors[1]:
        raise SystemExit(f"wrong result on {shapes}: errors {errors}")
    peers = {"pypto": lambda: ours(*inputs), "eager": lambda: eager(*inputs)}
    seconds = median_seconds(peers, budget)
    return seconds["eager"] / seconds["pypto"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="per case")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{describe_machine()}\n\n| Speed-up over eager | fp32 | bf16 |\n|---|---:|---:|")
    for name, case in tqdm(CASES.items(), leave=False, disable=None):
        ratios = [speed_up(case, dtype, args.seconds) for dtype in (torch.float32, torch.bfloat16)]
        tqdm.write(f"| {name} | {ratios[0]:.2f} | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
