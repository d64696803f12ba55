"""Whole models under the pypto backend, against eager and Inductor."""

from __future__ import annotations

import copy
import functools
import itertools
from typing import Any

import torch
import workloads
from report import DTYPES, Report, options, progress, require_match
from timing import median_seconds
from torch._inductor import config

MODES = {
    "inference": ["eager", "Inductor"],
    "freezing": ["Inductor"],
    "training": ["eager", "Inductor"],
}


@torch.no_grad()
def infer(name: str, dtype: torch.dtype, frozen: bool, budget: float) -> dict[str, float]:
    work = workloads.load(name, dtype)
    ours = torch.compile(work.model, backend="pypto", options={"freezing": frozen}, dynamic=False)
    exact = work.run(copy.deepcopy(work.model).double())
    require_match(name, work.run(ours), work.run(work.model), exact)
    inductor = torch.compile(work.model, dynamic=False)
    # Inductor packs weights only under the global setting.
    with config.patch(freezing=frozen):
        work.run(inductor)
    models = {"pypto": ours, **({} if frozen else {"eager": work.model}), "Inductor": inductor}
    peers = {peer: functools.partial(work.run, model) for peer, model in models.items()}
    with torch.compiler.set_stance("fail_on_recompile"):
        return median_seconds(peers, budget)


def train(dtype: torch.dtype, budget: float) -> dict[str, float]:
    work = workloads.small_gpt(dtype)

    def gradients(model: Any) -> torch.Tensor:
        parts = torch.autograd.grad(work.run(model), list(model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    models = {
        "pypto": torch.compile(copy.deepcopy(work.model), backend="pypto"),
        "eager": work.model,
        "Inductor": torch.compile(copy.deepcopy(work.model)),
    }
    ours, eager, _ = map(gradients, models.values())
    require_match("the GPT's gradient", ours, eager, gradients(copy.deepcopy(work.model).double()))

    def step(model: Any, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        work.run(model).backward()
        optimizer.step()

    peers = {
        peer: functools.partial(step, model, torch.optim.AdamW(model.parameters(), fused=True))
        for peer, model in models.items()
    }
    return median_seconds(peers, budget)


def main() -> None:
    parser = options(__doc__, seconds=4)
    parser.add_argument("--models", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    args = parser.parse_args()
    report = Report()
    for mode in args.modes:
        report.begin(mode, MODES[mode])
        names = ["small GPT"] if mode == "training" else args.models
        for name, dtype in progress(itertools.product(names, args.dtypes)):
            torch.compiler.reset()
            if mode == "training":
                seconds = train(DTYPES[dtype], args.seconds)
            else:
                seconds = infer(name, DTYPES[dtype], mode == "freezing", args.seconds)
            report.add(f"{name}, {dtype}", seconds, dtype)
        report.end()
    report.save(args.out)


if __name__ == "__main__":
    main()
