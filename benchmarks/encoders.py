"""Encoders in fp32 with freezing, against ONNX Runtime and OpenVINO."""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import tempfile
from pathlib import Path

import runtimes
import torch
import workloads
from report import Report, progress, require_match
from timing import median_seconds

SHAPES = ["1x16", "1x128", "1x512", "8x256"]
PEERS = {"ONNX Runtime": runtimes.with_onnx_runtime, "OpenVINO": runtimes.with_openvino}
# A peer may be less exact than eager, but one that computed in 16 bits would be off by over 1e-4.
PEER_TOLERANCE = 1e-5


@torch.no_grad()
def measure(name: str, batch: int, tokens: int, budget: float) -> dict[str, float]:
    work = workloads.encoder(name, batch, tokens)
    ours = torch.compile(work.model, backend="pypto", options={"freezing": True}, dynamic=False)
    exact = work.run(copy.deepcopy(work.model).double())
    require_match(name, work.run(ours), work.run(work.model), exact)
    peers = {"pypto": functools.partial(work.run, ours)}
    inputs = work.inputs(torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        runtimes.export(work.model, inputs, path)
        for peer, load in PEERS.items():
            peers[peer] = load(path, inputs)
            error = (peers[peer]() - exact).norm() / exact.norm()
            if not error <= PEER_TOLERANCE:
                raise SystemExit(f"{name} is off by {error:.1e} under {peer}")
        with torch.compiler.set_stance("fail_on_recompile"):
            return median_seconds(peers, budget)


def shape(text: str) -> tuple[int, int]:
    batch, tokens = map(int, text.split("x"))
    if batch < 1 or not 1 <= tokens <= workloads.MAX_POSITIONS:
        raise argparse.ArgumentTypeError(f"a sequence has 1 to {workloads.MAX_POSITIONS} tokens")
    return batch, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(workloads.ENCODERS)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--shapes", nargs="+", type=shape, default=list(map(shape, SHAPES)), metavar="BATCHxTOKENS"
    )
    parser.add_argument("--seconds", type=float, default=4, help="for each case")
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.md and STEM.svg")
    args = parser.parse_args()
    report = Report()
    report.begin("encoders", list(PEERS))
    for name, (batch, tokens) in progress(itertools.product(args.models, args.shapes)):
        torch.compiler.reset()
        report.add(f"{name}, {batch} x {tokens}", measure(name, batch, tokens, args.seconds))
    report.end()
    report.save(args.out)


if __name__ == "__main__":
    main()
