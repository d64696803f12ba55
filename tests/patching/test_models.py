"""A patched model computes what it did before."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from patching.tiny_models import (
    OPTIONS,
    OpNames,
    assert_close,
    greedy_tokens,
    left_padded,
    loss_and_gradients,
    tiny,
)
from support import assert_matches_eager

import pypto_ops

MAIN = ["llama", "qwen3", "qwen3_moe", "gemma3_text", "deepseek_v3"]
every_model = pytest.mark.parametrize(
    "name", [x if x in MAIN else pytest.param(x, marks=pytest.mark.slow) for x in OPTIONS]
)


def with_patched_copy(model):
    return model, pypto_ops.patch(copy.deepcopy(model))


@every_model
@pytest.mark.parametrize("attention", [None, "eager"])
def test_tokens_and_gradients_are_eagers(name, attention):
    """The last padding token predicts the first real one, so its attention counts too."""
    eager, patched = with_patched_copy(tiny(name, attention))
    with OpNames() as ran:
        tokens, grads = greedy_tokens(patched), loss_and_gradients(patched)
    assert torch.equal(tokens, greedy_tokens(eager))
    assert_close(grads, loss_and_gradients(eager))
    left = str(pypto_ops.patch_report(patched).left)
    assert ran.aten_products == ({"aten::bmm"} if "its einsum" in left else set())
    assert not ran.names & {"aten::rsqrt", "aten::native_layer_norm"}
    assert ("pypto::_rope" in ran.names) == (name not in ("gpt2", "opt"))
    if name in MAIN:
        assert not ran.aten_products
        assert not ran.names & {"aten::silu", "aten::gelu", "aten::sort"}


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_static_cache_and_a_prefill_that_continues_a_cache(name):
    eager, patched = with_patched_copy(tiny(name))
    for options in ({"cache_implementation": "static"}, {"prefill_chunk_size": 4}):
        assert torch.equal(greedy_tokens(patched, **options), greedy_tokens(eager, **options))


class Windows(OpNames):
    def __init__(self):
        super().__init__()
        self.windows = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().endswith("attention_forward"):
            self.windows.append(args[6:8] if "general" in op.name() else None)
        return op(*args, **(kwargs or {}))


def windows_of(models, tokens, mask):
    with torch.no_grad(), Windows() as ran:
        eager, patched = (model(tokens, mask, use_cache=False) for model in models)
    assert_close(patched, eager)
    return ran.windows


@pytest.mark.parametrize("attention", [None, "eager"])
def test_attention_skips_what_a_spelled_out_mask_hides(attention):
    models, tokens = with_patched_copy(tiny("gemma3_text", attention)), torch.randint(97, (2, 140))
    padding = torch.arange(140) < torch.tensor([[140], [137]])
    assert windows_of(models, tokens, padding) == [(5, 0), (-1, 0)]
    # Under eager's masks, left padding sees every key alike.
    expected = [None, None] if attention else [(5, 0), (-1, 0)]
    assert windows_of(models, tokens, padding.flip(1)) == expected


def test_a_mask_that_changes_in_place_is_looked_at_again():
    models, tokens = with_patched_copy(tiny("llama")), torch.randint(97, (1, 140))
    mask = torch.ones(1, 1, 140, 140, dtype=torch.bool).tril()
    assert windows_of(models, tokens, mask) == [(-1, 0)] * 2
    mask[..., 3, 9] = True
    assert windows_of(with_patched_copy(tiny("llama")), tokens, mask) == [None] * 2
    assert windows_of(models, tokens, mask) == [None] * 2


def test_packed_sequences_do_not_see_each_other():
    eager, patched = with_patched_copy(tiny("llama"))
    inputs = {"input_ids": left_padded()["input_ids"][:1], "use_cache": False}
    inputs["position_ids"] = torch.cat([torch.arange(4), torch.arange(7)])[None]
    assert_close(patched(**inputs), eager(**inputs))


def joined(grads):
    return torch.cat([x.flatten().float() for name, x in grads.items() if name != "loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize(
    "dtype, uses_autocast",
    [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)],
)
def test_16_bits_match_eager(name, attention, dtype, uses_autocast):
    """Eager attention gives NaN for padding in fp64, so fp32 stands for the exact result."""
    eager, patched = with_patched_copy(tiny(name, attention).to(dtype))
    exact = joined(loss_and_gradients(copy.deepcopy(eager).float())).double()
    results = []
    for model in (patched, eager):
        with torch.autocast("cpu", enabled=uses_autocast):
            results.append(joined(loss_and_gradients(model.float() if uses_autocast else model)))
    assert_matches_eager(*results, exact)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_what_the_ops_cannot_take_goes_to_the_models_own_code(name):
    eager, patched = with_patched_copy(tiny(name))
    eager.set_experts_implementation("eager")
    with OpNames() as ran:
        grads = loss_and_gradients(patched.double())
    assert_close(grads, loss_and_gradients(eager.double()))
    # DeepSeek's router works in fp32.
    assert {x for x in ran.names if x.startswith("pypto::")} <= {"pypto::linear", "pypto::matmul"}


def test_the_attention_weights_can_still_be_asked_for():
    ours, theirs = (
        model(**left_padded(), output_attentions=True).attentions
        for model in with_patched_copy(tiny("llama", "eager"))
    )
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs)


def test_weights_that_are_collected_by_hooks():
    sizes = {"hidden_size": 72, "intermediate_size": 72, "num_attention_heads": 3}
    config = transformers.SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    pixels = torch.randn(1, 3, 32, 32)
    ours, theirs = (x(pixels, output_attentions=True).attentions for x in with_patched_copy(model))
    assert len(ours) == 1
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_export_with_any_length():
    eager, patched = with_patched_copy(tiny("llama", use_cache=False))
    length = {1: torch.export.Dim("length", max=1024)}
    shapes = {"input_ids": length, "attention_mask": length}
    program = torch.export.export(patched, (), left_padded(), dynamic_shapes=shapes).module()
    inputs = {name: x.repeat(1, 13) for name, x in left_padded().items()}
    assert_close(program(**inputs), eager(**inputs))


def test_gradient_checkpointing():
    eager, patched = with_patched_copy(tiny("qwen3_moe").train())
    patched.gradient_checkpointing_enable()
    assert_close(loss_and_gradients(patched), loss_and_gradients(eager))


def test_the_trainers_count_of_items():
    inputs = left_padded() | {"labels": left_padded()["input_ids"]}
    ours, theirs = (
        model(**inputs, num_items_in_batch=torch.tensor(50)).loss
        for model in with_patched_copy(tiny("llama"))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v3"])
def test_a_patched_model_compiles_whole(name):
    eager, patched = with_patched_copy(tiny(name))
    patched.forward = torch.compile(patched.forward, backend="aot_eager", fullgraph=True)
    assert_close(loss_and_gradients(patched), loss_and_gradients(eager))


@pytest.mark.slow
def test_on_the_stand_in():
    script = Path(__file__).with_name("on_the_stand_in.py")
    result = subprocess.run([sys.executable, script, *MAIN], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == MAIN


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path):
    script = Path(__file__).with_name("ranks.py")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
    }
    first, second = (
        {
            "args": [sys.executable, script, rank, tmp_path, *MAIN],
            "env": shared | {"RANK": rank, "LOCAL_RANK": rank},
        }
        for rank in "01"
    )
    with subprocess.Popen(**second, stdout=subprocess.DEVNULL) as other:
        try:
            result = subprocess.run(**first, capture_output=True, text=True, timeout=900)
            assert result.returncode == 0, result.stderr
            assert other.wait(timeout=60) == 0
        finally:
            other.kill()
    assert result.stdout.split() == MAIN
