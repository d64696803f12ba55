"""Serves requests of different lengths from a paged cache, and checks them against `generate`.

Each step is one batch of packed tokens: the prompts of new requests, and one token of each running
request. A request that ends gives its pages back.

Needs `transformers`, and downloads HuggingFaceTB/SmolLM2-135M from Hugging Face.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import pypto_ops

NAME = "HuggingFaceTB/SmolLM2-135M"
PAGES, PAGE_SIZE, MOST_RUNNING = 12, 16, 3
PROMPTS = {  # with the number of tokens to generate
    "The capital of France is": 6,
    "A matrix is cut into tiles so that each one fits in a fast memory. This helps because": 24,
    "def fibonacci(n):": 30,
    "Once upon a time, in a village by the sea,": 16,
}


@dataclass
class Request:
    tokens: list[int]
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def paged_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, **step: Any) -> Any:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    k_cache, v_cache = step["caches"][module.layer_idx]
    torch.ops.pypto.store_kv(k, v, k_cache, v_cache, step["slots"])
    lengths = step["totals"], None, len(q), PAGES * PAGE_SIZE
    pages = {"seqused_k": step["lengths"], "block_table": step["table"]}
    out = torch.ops.pypto.varlen_attention(
        q, k_cache, v_cache, *lengths, window_size=(-1, 0), **pages
    )
    return out[None], None


def run_step(model: Any, caches: Any, running: list[Request], free_pages: list[int]) -> None:
    for r in running:
        while len(r.pages) * PAGE_SIZE < len(r.tokens):
            r.pages.append(free_pages.pop())
    new = [(r, at) for r in running for at in range(r.cached, len(r.tokens))]
    totals = torch.tensor([0, *itertools.accumulate(len(r.tokens) - r.cached for r in running)])
    logits = model(
        torch.tensor([[r.tokens[at] for r, at in new]]),
        position_ids=torch.tensor([[at for _, at in new]]),
        logits_to_keep=totals[1:] - 1,
        use_cache=False,
        caches=caches,
        slots=torch.tensor(
            [r.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for r, at in new]
        ),
        totals=totals,
        lengths=torch.tensor([len(r.tokens) for r in running]),
        table=torch.tensor([r.pages + [0] * (PAGES - len(r.pages)) for r in running]),
    ).logits
    for r, token in zip(running, logits[0].argmax(-1).tolist(), strict=True):
        r.cached = len(r.tokens)
        r.tokens.append(token)


@torch.no_grad()
def serve(model: Any, requests: list[Request]) -> None:
    config = model.config
    shape = (
        config.num_hidden_layers,
        2,
        PAGES,
        PAGE_SIZE,
        config.num_key_value_heads,
        config.head_dim,
    )
    caches, free_pages = torch.empty(shape), list(range(PAGES))
    while unfinished := [r for r in requests if len(r.tokens) < r.final_length]:
        running = unfinished[:MOST_RUNNING]
        run_step(model, caches, running, free_pages)
        free_pages += [page for r in running if len(r.tokens) == r.final_length for page in r.pages]


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    requests, expected = [], []
    for prompt, count in PROMPTS.items():
        inputs = tokenizer(prompt, return_tensors="pt")
        requests.append(Request(inputs.input_ids[0].tolist(), inputs.input_ids.size(1) + count))
        expected.append(model.generate(**inputs, do_sample=False, max_new_tokens=count)[0].tolist())

    pypto_ops.patch(model)
    AttentionInterface.register("my_pages", paged_attention)
    model.set_attn_implementation("my_pages")
    serve(model, requests)

    for r in requests:
        print(tokenizer.decode(r.tokens), end="\n\n")
    if [r.tokens for r in requests] != expected:
        raise SystemExit("the tokens differ from those of generate")
    print("These are the tokens that generate gives.")


if __name__ == "__main__":
    main()
