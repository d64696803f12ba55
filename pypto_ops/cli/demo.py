"""Compile a transformer block, show what was fused, check it against eager and time both."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import pypto_ops
from pypto_ops.inductor.report import Explanation


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*qkv)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", action="store_true", help="also print the generated kernels")


@torch.no_grad()
def run(args: argparse.Namespace) -> int:
    torch.manual_seed(0)
    block, x = Block(width=768, heads=12).eval(), torch.randn(1, 256, 768)
    print("Compiling a transformer block: 256 tokens, 768 wide, fp32. The first run takes a while.")
    report = pypto_ops.explain(block, x)
    print(report if args.source else _outline(report))

    compiled = torch.compile(block, backend="pypto")
    exact = copy.deepcopy(block).double()(x.double())
    ours, eager = ((model(x) - exact).norm() / exact.norm() for model in (compiled, block))
    print(f"\nRelative error against fp64: pypto {ours:.1e}, eager {eager:.1e}")
    if not ours <= 2 * eager:
        print("The compiled block does NOT match eager.")
        return 1
    print("The compiled block matches eager.")

    pairs = [(_seconds(compiled, x), _seconds(block, x)) for _ in range(30)]
    ours, eager = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(
        f"On this CPU, with {torch.get_num_threads()} threads: pypto {1e3 * ours:.1f} ms, "
        f"eager {1e3 * eager:.1f} ms, speed-up {eager / ours:.2f}x"
    )
    return 0


def _outline(report: Explanation) -> str:
    lines = [f"\n{len(report.kernels)} fused tile kernels (--source prints them):"]
    for kernel in report.kernels:
        t = kernel.tiling
        lines.append(f"  M={t.m} K={t.k} N={t.n}: {kernel.formula}  <-  {', '.join(kernel.nodes)}")
    lines += [f"  library op {op}  <-  {', '.join(nodes)}" for op, nodes in report.ops]
    lines += [f"  left to Inductor: {node}, because {reason}" for node, reason in report.skipped]
    return "\n".join(lines)


def _seconds(model: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    start = time.perf_counter()
    model(x)
    return time.perf_counter() - start
