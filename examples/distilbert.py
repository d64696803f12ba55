"""Compiles DistilBERT with the pypto backend, and checks the result and what ran.

Needs `transformers`, and downloads distilbert/distilbert-base-uncased from Hugging Face.
"""

import copy

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"
SENTENCES = [
    "A tile kernel moves blocks of a matrix through small, fast memories.",
    "The same source runs on a CPU.",
]


@torch.no_grad()
def main() -> None:
    model = AutoModel.from_pretrained(NAME).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}

    compiled = torch.compile(model, backend="pypto")
    compiled(**inputs)
    with torch.profiler.profile() as profile:
        ours = compiled(**inputs).last_hidden_state

    eager = model(**inputs).last_hidden_state
    exact = copy.deepcopy(model).double()(**inputs).last_hidden_state
    our_error, eager_error = ((x - exact).norm() / exact.norm() for x in (ours, eager))
    print(f"relative error against fp64: pypto {our_error:.2e}, eager {eager_error:.2e}")
    if not our_error <= 2 * eager_error:
        raise SystemExit("the compiled model does not match eager")

    calls = {event.key: event.count for event in profile.key_averages()}
    left = {name: calls.get(name, 0) for name in ("aten::mm", "aten::addmm", "aten::bmm")}
    print(f"pypto::fused ran {calls['pypto::fused']} times; ATen's products: {left}")
    if any(left.values()):
        raise SystemExit("some products still ran in ATen")


if __name__ == "__main__":
    main()
