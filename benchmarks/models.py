"""DistilBERT under the pypto backend, against eager and Inductor. Its weights are random."""

from __future__ import annotations

import copy
import functools

import torch
from timing import describe_machine, median_seconds
from transformers import DistilBertConfig, DistilBertModel

TOKENS = 128


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    print(f"{describe_machine()}\n")
    print(f"| DistilBERT, {TOKENS} tokens | pypto (ms) | eager | Inductor | ratio to the faster |")
    print("|---|---:|---:|---:|---:|")
    tokens = torch.randint(0, 30000, (1, TOKENS))
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model = DistilBertModel(DistilBertConfig()).eval().to(dtype)
        models = {
            "pypto": torch.compile(model, backend="pypto"),
            "eager": model,
            "Inductor": torch.compile(model),
        }
        exact = copy.deepcopy(model).double()(tokens)[0]
        errors = {peer: (run(tokens)[0] - exact).norm() for peer, run in models.items()}
        if not errors["pypto"] <= 2 * errors["eager"]:
            raise SystemExit(f"wrong result in {name}: errors {errors}")
        peers = {peer: functools.partial(run, tokens) for peer, run in models.items()}
        ours, *others = median_seconds(peers, budget=5).values()
        times = " | ".join(f"{1e3 * seconds:.1f}" for seconds in (ours, *others))
        print(f"| {name} | {times} | {min(others) / ours:.2f} |")


if __name__ == "__main__":
    main()
