"""Fine-tunes SmolLM2 with and without `pypto_ops.patch`, and compares the losses and the memory.

Needs `transformers`, and downloads HuggingFaceTB/SmolLM2-135M from Hugging Face. The text is
Python's own documentation.
"""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pypto_ops

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS, BATCH, LENGTH = 6, 2, 512


def train(is_patched: bool) -> tuple[list[float], int]:
    """The loss of each step, and the process's peak memory in MiB."""
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    if is_patched:
        print(pypto_ops.patch_report(pypto_ops.patch(model)))
    tokenizer, count = AutoTokenizer.from_pretrained(NAME), STEPS * BATCH * LENGTH
    tokens = tokenizer(topics["specialnames"], max_length=count, truncation=True).input_ids
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for batch in torch.tensor(tokens).view(STEPS, BATCH, LENGTH):
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def in_a_new_process(is_patched: bool) -> tuple[list[float], int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(train, is_patched).result()


def main() -> None:
    (eager, eager_peak), (ours, our_peak) = map(in_a_new_process, (False, True))
    for step, losses in enumerate(zip(eager, ours, strict=True)):
        print("step {}: eager {:.5f}, patched {:.5f}".format(step, *losses))
    print(f"peak memory: eager {eager_peak} MiB, patched {our_peak} MiB")
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
