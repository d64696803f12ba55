"""What `patch` leaves alone, and what it says."""

import copy
import gc
import inspect
import io
import subprocess
import sys
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from patching.tiny_models import OpNames, assert_close, left_padded, loss_and_gradients, tiny
from torch import nn

import pypto_ops


def ops_of(model):
    with OpNames() as ran:
        loss_and_gradients(model)
    return ran


def test_another_model_of_the_same_config_is_unaffected():
    first = tiny("qwen3_moe")
    second = type(first)(first.config)
    pypto_ops.patch(first)
    assert not [x for x in ops_of(second).names if x.startswith("pypto::")]


def test_the_saved_files_are_the_same(tmp_path):
    model = tiny("deepseek_v3")
    model.save_pretrained(tmp_path / "before")
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert pypto_ops.patch(model) is model
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.save_pretrained(tmp_path / "after")
    before, after = (
        {x.name: x.read_bytes() for x in (tmp_path / name).iterdir()}
        for name in ("before", "after")
    )
    assert before == after and len(before) > 1


def test_copies_and_pickles_stay_patched_and_have_their_own_weights():
    model = pypto_ops.patch(tiny("qwen3_moe"))
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = loss_and_gradients(model)
    for x in model.parameters():
        x.data.zero_()
    for each in copies:
        assert not ops_of(each).aten_products
        assert_close(loss_and_gradients(each), expected)


def test_a_patched_model_is_freed_at_once():
    model = pypto_ops.patch(tiny("llama"))
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("order", ["adapters first", "patch first", "patch twice"])
def test_lora(order):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = tiny("llama")
    eager = adapted(copy.deepcopy(model))
    model = adapted(model if order == "adapters first" else pypto_ops.patch(model))
    model = model if order == "patch first" else pypto_ops.patch(model)
    assert_close(loss_and_gradients(model), loss_and_gradients(eager))
    assert bool(ops_of(model).aten_products) == (order == "patch first")
    assert "pypto::swiglu" in ops_of(model).names
    ours, theirs = (x.merge_and_unload()(**left_padded()).logits for x in (model, eager))
    assert_close({"logits": ours}, {"logits": theirs})


def test_hooks_that_were_there_before_still_run():
    calls = []

    class Count(ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            calls.append(module)
            return args, kwargs

    model = tiny("llama")
    for module in model.model.layers[0].modules():
        add_hook_to_module(module, Count())
    assert not ops_of(pypto_ops.patch(model)).aten_products
    assert model.model.layers[0].mlp.up_proj in calls


def test_a_model_without_weights_can_be_patched_before_it_is_loaded():
    eager = tiny("gemma3_text")
    with torch.device("meta"):
        model = pypto_ops.patch(type(eager)(eager.config))
    assert pypto_ops.patch_report(model) == pypto_ops.patch_report(pypto_ops.patch(eager))


class ClampedNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-500, 500))


class NormWithEpsOutside(nn.RMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


class NormThatDropsInTraining(nn.RMSNorm):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.1, self.training)


@pytest.mark.parametrize("cls", [ClampedNorm, NormWithEpsOutside, NormThatDropsInTraining])
def test_a_norm_that_computes_something_else_stays(cls):
    model = pypto_ops.patch(nn.Sequential(cls(72, 1e-6), nn.RMSNorm(72, 1e-6)).eval())
    report = pypto_ops.patch_report(model)
    assert report.replaced == {"1": ["rms_norm"]} and "neither RMSNorm" in report.left["0"]
    assert type(model[0]) is cls


class Mlp(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.c, self.formula = *(nn.Linear(72, 72) for _ in range(3)), formula

    def forward(self, x):
        return self.formula(self, x)


@pytest.mark.parametrize(
    "formula, op",
    [
        (lambda m, x: m.a(m.b(x) * F.silu(m.c(x))), "swiglu"),
        (lambda m, x: m.c(F.gelu(m.a(x), approximate="tanh") * m.b(x)), "geglu"),
        (lambda m, x: m.c(F.silu(m.a(x).clamp(max=7)) * m.b(x)), None),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + x, None),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(2 * x)), None),
        (lambda m, x: m.c(F.mish(m.a(x)) * m.b(x)), None),
        (
            lambda m, x: (F.dropout if m.training else lambda y: y)(m.c(F.silu(m.a(x)) * m.b(x))),
            None,
        ),
    ],
)
def test_an_mlp_is_known_by_what_it_does(formula, op):
    model, x = Mlp(formula), 5 * torch.randn(9, 72)
    results = []
    for each in (copy.deepcopy(model), pypto_ops.patch(model)):
        torch.manual_seed(0)
        results.append({"out": each(x)})
    assert_close(*results)
    report = pypto_ops.patch_report(model)
    assert report.replaced.get("") == (op and [op]) and ("" in report.left) == (op is None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_that_are_out_of_reach_stay():
    model = nn.Sequential(torch.jit.script(nn.Linear(3, 3)), nn.MultiheadAttention(4, 2))
    report = pypto_ops.patch_report(pypto_ops.patch(model))
    assert report.replaced == {} and report.left.keys() == {"0", "1", "1.out_proj"}


def test_a_forward_that_something_else_replaced_stays():
    layer = nn.Linear(3, 3)
    layer.forward = lambda x: x
    assert "has replaced its forward" in pypto_ops.patch_report(pypto_ops.patch(layer)).left[""]


def test_an_attention_implementation_that_the_user_chose_stays():
    transformers.AttentionInterface.register("mine", lambda module, q, *args, **_: (q.mT, None))
    model = pypto_ops.patch(tiny("llama", "mine"))
    assert "is 'mine'" in pypto_ops.patch_report(model).left["model.layers.0.self_attn"]


def logits_of(model):
    return {"logits": model(**left_padded()).logits}


@pytest.mark.parametrize("patches_again", [False, True])
def test_an_activation_that_is_changed_afterwards(patches_again):
    eager = tiny("llama")
    model = pypto_ops.patch(copy.deepcopy(eager))
    for each in (eager, model):
        each.model.layers[0].mlp.act_fn = nn.ReLU()
    assert_close(logits_of(pypto_ops.patch(model) if patches_again else model), logits_of(eager))


@pytest.mark.parametrize(
    "name, function",
    [
        ("apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k)),
        ("eager_attention_forward", lambda module, q, *_, **__: (q.transpose(1, 2), None)),
    ],
)
def test_a_function_of_the_models_file_that_the_user_replaced(name, function, monkeypatch):
    pypto_ops.patch(tiny("llama", "eager"))
    monkeypatch.setattr(transformers.models.llama.modeling_llama, name, function)
    eager = tiny("llama", "eager")
    assert_close(logits_of(pypto_ops.patch(copy.deepcopy(eager))), logits_of(eager))


def test_patching_again_takes_what_was_left_the_first_time():
    transformers.AttentionInterface.register("mine", lambda *_, **__: None)
    model = pypto_ops.patch(tiny("gpt2", "mine"))
    model.set_attn_implementation("sdpa")
    assert "pypto::_attention_forward" in ops_of(pypto_ops.patch(model)).names


def test_a_copy_of_a_compiled_module_has_its_own_weights():
    layer = pypto_ops.patch(nn.Linear(72, 72, bias=False))
    layer.compile(backend="eager")
    twin = copy.deepcopy(layer)
    twin.weight.data.zero_()
    assert not twin(torch.ones(72)).any()


def test_signatures_stay():
    class Similarity(nn.Module):
        def forward(self, queries, documents, labels=None):
            return queries @ documents.T

    model = nn.Sequential(Similarity(), tiny("qwen3_moe"))
    before = [inspect.signature(x.forward) for x in model.modules()]
    assert pypto_ops.patch_report(pypto_ops.patch(model)).replaced["0"] == ["matmul"]
    assert [inspect.signature(x.forward) for x in model.modules()] == before


def test_the_default_dtype_does_not_matter():
    model = tiny("qwen3")
    expected = pypto_ops.patch_report(pypto_ops.patch(copy.deepcopy(model)))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert pypto_ops.patch_report(pypto_ops.patch(model)) == expected
        assert torch.get_default_dtype() is torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_report():
    lines = str(pypto_ops.patch_report(pypto_ops.patch(tiny("qwen3_moe")))).splitlines()
    assert "  model.layers.*.self_attn (2 of them): attention, rope" in lines
    assert "  model.layers.*.mlp.gate (2 of them): linear" in lines
    assert "  (the model): cross_entropy" in lines
    assert lines[lines.index("Left:") :] == [
        "Left:",
        "  model.embed_tokens: no op stands for Embedding",
        "  model.rotary_emb: no op stands for Qwen3MoeRotaryEmbedding",
    ]


def test_bad_arguments():
    with pytest.raises(pypto_ops.PyptoError, match=r"takes a torch\.nn\.Module, got str"):
        pypto_ops.patch("gpt2")
    with pytest.raises(pypto_ops.PyptoError, match="has not been given to"):
        pypto_ops.patch_report(nn.Linear(3, 3))


def test_importing_the_package_does_not_import_transformers():
    program = "import sys, pypto_ops; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
