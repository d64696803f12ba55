"""The peak memory of a language model's last layer and loss, forward and backward, on a CPU.

Each peer runs once, in a process of its own. Its peak is how far that process's resident memory
rose above what it was before the inputs were made, so it includes the inputs and their gradients.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import describe_machine
from torch import Tensor

import pypto_ops  # noqa: F401 - registers the ops

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As transformers computes it."""
    return F.cross_entropy(F.linear(x, weight).float(), target)


def chunked(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """It needs torch 2.13."""
    return F.linear_cross_entropy(x, weight, target, options=torch.nn.LinearCrossEntropyOptions())


PEERS: dict[str, Callable[..., Tensor]] = {
    "eager": eager,
    "F.linear_cross_entropy": chunked,
    "pypto": torch.ops.pypto.linear_cross_entropy,
}


def resident_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def measure(peer: str, args: argparse.Namespace) -> tuple[float, list[float]]:
    """The peak in MiB, and then the loss and the norms of the gradients."""
    torch.manual_seed(0)
    before, dtype = resident_mib("VmRSS"), DTYPES[args.dtype]
    x = torch.randn(args.tokens, args.hidden, dtype=dtype)
    weight = torch.randn(args.classes, args.hidden, dtype=dtype).mul_(args.hidden**-0.5)
    target = torch.randint(args.classes, (args.tokens,))
    loss = PEERS[peer](x.requires_grad_(), weight.requires_grad_(), target)
    grads = torch.autograd.grad(loss, [x, weight])
    peak = resident_mib("VmHWM") - before
    return peak, [loss.item(), *(grad.double().norm().item() for grad in grads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=576)
    parser.add_argument("--classes", type=int, default=128000)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()

    print(f"{describe_machine()}\n")
    print("| Peer | Peak (MiB) | Loss | Norm of dx | Norm of dweight |\n|---|--:|--:|--:|--:|")
    peaks, results = {}, {}
    for peer in args.peers:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[peer], results[peer] = pool.submit(measure, peer, args).result()
        cells = " | ".join(f"{value:.6g}" for value in results[peer])
        print(f"| {peer} | {peaks[peer]:.0f} | {cells} |", flush=True)
    if {"eager", "pypto"} <= peaks.keys():
        torch.testing.assert_close(results["pypto"], results["eager"], rtol=1e-3, atol=0)
        print(f"\nOur peak is {peaks['pypto'] / peaks['eager']:.1%} of eager's.")


if __name__ == "__main__":
    main()
