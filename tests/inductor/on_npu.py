"""The backend on npu tensors. `test_without_inductor.py` runs this on the stand-in device."""

import pytest
import torch
from inductor.harness import assert_same_results, profiled, with_gradients
from support import randn
from torch._inductor.graph import GraphLowering
from torch.nn import functional as F

import pypto_ops
from pypto_ops.runtime.tally import tally

M, N = 9, 70


@pytest.fixture(autouse=True)
def no_code_generation(monkeypatch):
    monkeypatch.delattr(GraphLowering, "run")


def npu(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype).npu()


def run(function, *args, wrap=lambda function: function, **options):
    """Checks the compiled function against eager. Returns the calls of our ops that it makes."""
    compiled = wrap(torch.compile(function, backend="pypto", fullgraph=True, **options))
    compiled(*args)
    before = tally.launches
    ours, calls = profiled(compiled, *args)
    assert tally.launches > before
    assert_same_results(ours, wrap(function), *args)
    return {name[7:]: count for name, count in calls.items() if name.startswith("pypto::")}


CHAINS = {
    "one add": lambda x, y, z: x + y,
    "adds": lambda x, y, z: x + y + z - 2,
    "two branches": lambda x, y, z: x * z + torch.exp(y) * y,
    "activations": lambda x, y, z: F.silu(x) * F.gelu(y) + F.softplus(x * z),
    "two outputs": lambda x, y, z: ((s := x + y), (s * z).relu()),
    "through a view": lambda x, y, z: (x + y).view(2, M, 7, 10) * z[0, :10],
    "permuted": lambda x, y, z: (x.transpose(0, 1) - y.transpose(0, 1)).tanh(),
    "masks": lambda x, y, z: torch.where(x > y, x, z).masked_fill(y < 0, 2.0),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_kernel(name):
    assert run(CHAINS[name], npu(2, M, N), npu(2, M, N), npu(M, N)) == {"fused": 1}


def test_dtypes_promote():
    x, y = npu(M, N, dtype=torch.bfloat16), npu(N, dtype=torch.float16)
    assert run(lambda x, y, z: (x + y) * z, x, y, npu()) == {"fused": 1}


@pytest.mark.parametrize(("count", "kernels"), [(12, 1), (20, 2)])
def test_many_tensors_shrink_the_chunk_and_then_split(count, kernels):
    assert run(lambda *x: sum(x[1:], x[0]), *npu(count, 5000)) == {"fused": kernels}


def test_the_rest_runs_as_torch_ops():
    def function(x, w, scale):
        return (torch.cumsum(x @ w + 1, 0).atan() * scale) + 1

    args = npu(M, 20), npu(20, N), npu(N, M).t()
    assert run(function, *args, mode="max-autotune") == {"fused": 2}
    reasons = dict(pypto_ops.explain(function, *args).skipped)
    assert "no aten.atan" in reasons["atan"] and "would need a copy" in reasons["mul"]


def test_an_input_is_updated_in_place():
    def function(x, y):
        before = x * 2
        x.add_(y)
        return before + x

    x, y = npu(2, M, N)
    expected = function(changed := x.clone(), y)
    torch.testing.assert_close(torch.compile(function, backend="pypto")(x, y), expected)
    torch.testing.assert_close(x, changed)


def test_dynamic_shapes_compile_once():
    def function(x, w, b):
        return (F.layer_norm(F.linear(x, w, b).relu(), b.shape) + b).flatten(0, 1) * 2

    compiled = torch.compile(function, backend="pypto", dynamic=True)
    compiled(npu(2, M, 20), npu(N, 20), npu(N))
    args = npu(3, 5, 17), npu(33, 17), npu(33)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results(compiled(*args), function, *args)


def test_a_dynamic_row_that_grows_too_long_is_left_to_pytorch():
    compiled = torch.compile(lambda x: x.sum(-1), backend="pypto", dynamic=True)
    for length, launches in [(100, 1), (2**18 + 1, 0)]:
        x, before = npu(2, length), tally.launches
        torch.testing.assert_close(compiled(x), x.sum(-1))
        assert tally.launches - before == launches


def llama_norm(x, w):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


NORMS = {
    "layer_norm": ("layer_norm", lambda x, w: F.layer_norm(x, (N,), w, w.detach())),
    "no weight": ("layer_norm", lambda x, w: F.layer_norm(x, (N,))),
    "rms_norm": ("rms_norm", lambda x, w: F.rms_norm(x, (N,), w, 1e-6)),
    "written out": ("rms_norm", llama_norm),
    "softmax": ("softmax", lambda x, w: x.softmax(1)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_and_softmax_train_on_our_ops(name):
    op, function = NORMS[name]
    x, w = npu(2, M, N, dtype=torch.bfloat16), npu(N, dtype=torch.bfloat16)
    calls = run(function, x, w, wrap=with_gradients)
    assert calls[op] == 1 and "fused" not in calls
    assert any(name.endswith("_backward") for name in calls)


def test_rms_norm_has_eagers_default_eps():
    x = (randn(M, N) / 1000).bfloat16().npu()
    ours = torch.compile(F.rms_norm, backend="pypto")(x, (N,))
    torch.testing.assert_close(ours, F.rms_norm(x, (N,)))


def test_a_module_whose_eps_and_scale_become_symbolic():
    class Layer(torch.nn.Module):
        eps, scale = 1e-5, 0.3

        def forward(self, x):
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
            return (x @ x.mT * self.scale).softmax(-1) @ x

    calls = run(Layer(), npu(2, M, 32, dtype=torch.bfloat16), dynamic=True)
    assert calls["rms_norm"] == calls["_attention_forward"] == 1


def test_a_block_trains_under_autocast():
    def block(x, w, gain):
        with torch.autocast("npu", torch.bfloat16):
            q = F.linear(F.layer_norm(x, (32,), gain), w).unflatten(-1, (2, 16)).transpose(1, 2)
            attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
            return x + F.gelu(F.linear(attended.transpose(1, 2).flatten(2), w))

    calls = run(block, npu(2, M, 32), npu(32, 32) / 6, npu(32), wrap=with_gradients)
    assert {"layer_norm", "_attention_forward", "_attention_backward", "fused"} <= calls.keys()
