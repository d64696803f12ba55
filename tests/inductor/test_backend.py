"""The backend as `torch.compile` drives it: shapes, training, options and caches."""

from pathlib import Path

import pytest
import torch
from inductor.harness import (
    assert_no_aten_products,
    assert_same_results,
    check,
    profiled,
    run_script,
)
from support import randn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn import functional as F

import pypto_ops
from pypto_ops.inductor import with_inductor


def layer(x, w, b, r):
    return F.linear(x, w, b) + r


def layer_args(batch=2, m=9, k=20, n=33):
    return randn(batch, m, k), randn(n, k), randn(n), randn(batch, m, n)


def test_dynamic_shapes_compile_once():
    compiled = torch.compile(layer, backend="pypto", dynamic=True)
    compiled(*layer_args())
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(3, 5, 64, 7), (2, 300, 17, 270), (7, 7, 7, 7)]:
            args = layer_args(*sizes)
            ours, calls = profiled(compiled, *args)
            assert_same_results(ours, layer, *args)
            assert calls["pypto::fused"] == 1


def test_training():
    def gradients(function):
        def run(*args):
            args = [x.detach().requires_grad_() for x in args]
            return torch.autograd.grad(function(*args).sum(), args)  # a gradient of stride zero

        return run

    args, ours = layer_args(), gradients(torch.compile(layer, backend="pypto"))
    ours(*args)
    grads, calls = profiled(ours, *args)
    assert_same_results(grads, gradients(layer), *args)
    assert calls["pypto::fused"] == 3
    assert_no_aten_products(calls)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "max-autotune"},
        {"options": {"pattern-matcher": True}},
        {"options": {"cpp_wrapper": True}},
    ],
)
def test_modes_and_options(settings):
    check(layer, *layer_args(), **settings)


@pytest.mark.parametrize(
    ("sets", "capability", "setting", "expected"),
    [
        (["avx512", "avx2", "portable"], "AVX512", None, True),
        (["avx2", "portable"], "AVX2", None, True),
        (["avx512", "avx2", "portable"], "AVX2", None, None),
        (["portable"], "DEFAULT", None, None),
        (["avx2", "portable"], "AVX2", False, False),
    ],
)
def test_trial_builds_are_skipped_only_if_torch_runs_on_the_widest_vectors(
    sets, capability, setting, expected, monkeypatch
):
    def compile_fx(module, inputs, config_patches, decompositions):
        with config.patch(config_patches):
            return config.cpp.vec_isa_ok

    monkeypatch.setattr(with_inductor, "compile_fx", compile_fx)
    monkeypatch.setattr(with_inductor, "available_instruction_sets", lambda: sets)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    with config.patch({"cpp.vec_isa_ok": setting}):
        module = torch.fx.symbolic_trace(lambda x: x)
        assert with_inductor.compile_with_inductor(module, [], {}, None) is expected


def test_a_global_cpp_wrapper_setting_is_harmless_in_both_directions():
    args = [x.requires_grad_() for x in layer_args()]

    def gradients(function):
        return lambda *args: torch.autograd.grad(function(*args).square().sum(), args)

    with config.patch(cpp_wrapper=True):
        grads = gradients(torch.compile(layer, backend="pypto"))(*args)
    assert_same_results(grads, gradients(layer), *args)


@torch.no_grad()
def test_freezing():
    module, x = torch.nn.Linear(20, 33), randn(9, 20)
    compiled = torch.compile(module, backend="pypto", options={"freezing": True})
    compiled(x)
    ours, calls = profiled(compiled, x)
    torch.testing.assert_close(ours, module(x))
    assert calls["pypto::fused"] == 1


def test_the_bodies_of_control_flow():
    def function(flag, a, b):
        return torch.cond(flag, lambda a, b: (a @ b).relu(), lambda a, b: a @ b + 1, (a, b))

    check(function, torch.tensor(False), randn(9, 20), randn(20, 33))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"unknown torch\.compile options: no_such"):
        torch.compile(layer, backend="pypto", options={"no_such": 1})(*layer_args())


def test_the_users_own_pass_runs_first():
    seen = []

    class Recorder(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(node.target for node in graph.nodes)

        def uuid(self):
            return None

    check(layer, *layer_args(), options={"post_grad_custom_pre_pass": Recorder()})
    assert torch.ops.aten.addmm.default in seen


@pytest.mark.slow
def test_a_second_process_needs_neither_the_pass_nor_a_compiler(tmp_path):
    script = """
        import torch
        from torch._dynamo.utils import counters

        a, b, c = torch.randn(9, 20), torch.randn(20, 33), torch.randn(33)
        with torch.profiler.profile() as profile:
            ours = torch.compile(lambda a, b, c: a @ b + c, backend="pypto")(a, b, c)
        torch.testing.assert_close(ours, a @ b + c)
        assert "pypto::fused" in [event.key for event in profile.key_averages()]
        print(counters["inductor"]["fxgraph_cache_hit"])
    """
    cache = str(tmp_path / "inductor")
    hits = [run_script(tmp_path, script, TORCHINDUCTOR_CACHE_DIR=cache) for _ in range(2)]
    assert [int(count) for count in hits] == [0, 1]


@pytest.mark.parametrize(
    "edited", ["errors.py", "inductor/fusion/fuse.py", "kernels/gemm/linear.py"]
)
def test_inductors_cache_key_changes_with_any_source_file(edited, tmp_path, monkeypatch):
    def key_of(name, edited=None):
        """A small checkout, in which `kernels` is a link as it is in ours."""
        package = tmp_path / name / "pypto_ops"
        (package / "inductor/fusion").mkdir(parents=True)
        (package.parent / "kernels/gemm").mkdir(parents=True)
        (package / "kernels").symlink_to("../kernels")
        for file in ("errors.py", "inductor/fusion/fuse.py", "kernels/gemm/linear.py"):
            (package / file).write_text("new" if file == edited else "old")
        monkeypatch.setattr(with_inductor, "_PACKAGE", package)
        return with_inductor._Pass([], print, is_cached=True).uuid()

    assert Path(pypto_ops.__file__).parent == with_inductor._PACKAGE
    assert key_of("first") == key_of("copy") != key_of("changed", edited)


def test_explain_shows_the_kernel():
    report = pypto_ops.explain(layer, *layer_args())
    (kernel,) = report.kernels
    assert {"addmm", "add"} <= set(kernel.nodes)
    assert (kernel.tiling.m, kernel.tiling.k, kernel.tiling.n) == (18, 20, 33)
    assert "@pl.jit" in kernel.source and kernel.source in str(report)
    assert report.skipped == []


def test_explain_says_why_a_product_is_left():
    report = pypto_ops.explain(torch.mm, randn(4, 4).double(), randn(4, 4).double())
    ((node, reason),) = report.skipped
    assert (node, report.kernels) == ("mm", [])
    assert "float64" in reason and reason in str(report)
