"""Small random configurations of Hugging Face models, in inference."""

import copy

import pytest
import torch
import transformers as hf
from inductor.harness import assert_no_aten_products, profiled
from support import assert_matches_eager, randn

pytestmark = pytest.mark.slow

VOCABULARY = 99
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1}


def build(name, attention="sdpa"):
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": None}
    kind, config = {
        "distilbert": (
            hf.AutoModel,
            hf.DistilBertConfig(dim=48, hidden_dim=80, n_heads=3, n_layers=1, **common),
        ),
        "gpt2": (
            hf.AutoModelForCausalLM,
            hf.GPT2Config(n_embd=48, n_head=3, n_layer=1, eos_token_id=None, **common),
        ),
        "llama": (
            hf.AutoModelForCausalLM,
            hf.LlamaConfig(
                num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, **SIZES, **common
            ),
        ),
        "t5": (
            hf.AutoModelForSeq2SeqLM,
            hf.T5Config(d_model=48, d_kv=16, d_ff=80, num_heads=3, num_layers=1, **common),
        ),
        "vit": (
            hf.AutoModel,
            hf.ViTConfig(num_attention_heads=3, image_size=32, patch_size=8, **SIZES, **common),
        ),
    }[name]
    return kind.from_config(config, attn_implementation=attention).eval()


def inputs_for(name):
    if name == "vit":
        return {"pixel_values": randn(2, 3, 32, 32, dtype=torch.bfloat16)}
    tokens = torch.randint(VOCABULARY, (2, 19))
    inputs = {"input_ids": tokens, "attention_mask": torch.arange(19) < torch.tensor([[19], [12]])}
    return inputs | {"decoder_input_ids": tokens[:, :7]} if name == "t5" else inputs


def run(model, inputs):
    cast = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    return model(**cast)[0]


CASES = [
    ("distilbert", torch.bfloat16, "sdpa"),
    ("gpt2", torch.float32, "eager"),
    ("llama", torch.bfloat16, "eager"),
    ("t5", torch.float32, "eager"),
    ("vit", torch.float32, "sdpa"),
]


@pytest.mark.parametrize(("name", "dtype", "attention"), CASES, ids=str)
@torch.no_grad()
def test_a_model_matches_eager_with_no_aten_product(name, dtype, attention):
    model, inputs = build(name, attention).to(dtype), inputs_for(name)
    compiled = torch.compile(model, backend="pypto", fullgraph=True)
    run(compiled, inputs)
    ours, calls = profiled(run, compiled, inputs)
    assert_matches_eager(ours, run(model, inputs), run(copy.deepcopy(model).double(), inputs))
    assert calls["pypto::_attention_forward"] == (3 if name == "t5" else 1)
    assert_no_aten_products(calls)


def test_generate_stops_compiling():
    model, prompt = build("llama"), torch.randint(VOCABULARY, (1, 9))
    expected = model.generate(prompt, do_sample=False, max_new_tokens=20)
    model.forward = torch.compile(model.forward, backend="pypto", fullgraph=True)
    model.generate(prompt, do_sample=False, max_new_tokens=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens, calls = profiled(model.generate, prompt, do_sample=False, max_new_tokens=20)
    assert torch.equal(tokens, expected)
    assert calls["pypto::_attention_forward"] == 20
    assert_no_aten_products(calls)
