"""The launches in each layer of a decoder. `test_without_inductor.py` runs this on the stand-in."""

import copy

import pytest
import torch
import transformers as hf
from inductor.harness import aten_launches
from support import assert_matches_eager

from pypto_ops.runtime.tally import tally

IDS = torch.arange(18).view(2, 9) * 5
MASK = torch.tensor([[0, 0, *[1] * 8], [1] * 10])


def prefill(model, ids, mask):
    return torch.no_grad()(lambda forward: [forward(ids, mask[:, :-1]).logits])


def decode(model, ids, mask):
    cache = hf.StaticCache(model.config, max_cache_len=16)
    torch.no_grad()(model)(ids, mask[:, :-1], past_key_values=cache)

    @torch.no_grad()
    def step(forward):
        logits = forward(ids[:, :1], mask, past_key_values=cache).logits
        return [logits, cache.layers[-1].keys, cache.layers[-1].values]

    return step


def train(model, ids, mask):
    model.zero_grad()

    def step(forward):
        forward(ids, mask[:, :-1], labels=ids, use_cache=False).loss.backward()
        return [x.grad for x in model.parameters()]

    return step


def launches(name, layers, prepare):
    """Ours and ATen's in a warm call, whose results must match eager."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model(name, num_hidden_layers=layers, **sizes, **heads)
    model = hf.AutoModelForCausalLM.from_config(config).bfloat16()
    exact = copy.deepcopy(model).double()
    args = model.npu(), IDS.npu(), MASK.npu()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="pypto", fullgraph=True)

    results = prepare(*args)(compiled), prepare(*args)(model), prepare(exact, IDS, MASK)(exact)
    assert_matches_eager(*(torch.cat([x.cpu().flatten() for x in tensors]) for tensors in results))
    aten_launches(prepare(*args), compiled)
    step, before = prepare(*args), tally.launches
    aten = aten_launches(step, compiled)
    return tally.launches - before, aten


@pytest.mark.parametrize(
    ("name", "prepare", "expected"),
    [
        *[("llama", prefill, 8), ("llama", decode, 8), ("llama", train, 29)],
        *[("qwen3", prefill, 10), ("qwen3", decode, 10), ("qwen3", train, 36)],
    ],
)
def test_a_layer_leaves_nothing_to_aten(name, prepare, expected):
    (two, aten_of_two), (three, aten_of_three) = (launches(name, n, prepare) for n in (2, 3))
    assert (three - two, aten_of_three) == (expected, aten_of_two)
