"""Products that share an operand are one launch."""

import functools

import pytest
import torch
from inductor.harness import assert_same_results, with_gradients
from support import assert_matches_eager, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import pypto_ops
from pypto_ops.generate.spec import Input, Output, Spec, Step
from pypto_ops.inductor.backend import compile_graph
from pypto_ops.inductor.fusion.siblings import share_inputs
from pypto_ops.inductor.report import Explanation
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.selection import target_named

pytestmark = pytest.mark.usefixtures("op_by_op", "poisoned_allocations")

BARE = Spec("bf16", (), (), (), (Output("p", "bf16", 0),)).to_text()
BIASED = Spec(
    "bf16", (Input("bf16", 0),), (), (Step("add", ("p", "x0")),), (Output("v0", "bf16", 0),)
).to_text()
TIMES = Spec(
    "bf16", (), (), (Step("mul", ("p", "p1")),), (Output("v0", "bf16", 0),), products=2
).to_text()
fused, siblings = torch.ops.pypto.fused, torch.ops.pypto._fused_siblings


def bf16(*shapes):
    return [randn(*shape, dtype=torch.bfloat16) / 2 for shape in shapes]


def kernels_of(function, *args, wrap=lambda function: function):
    """Checks the results, and that `explain` lists what is launched. Returns the products' names."""
    report = Explanation()
    torch.compiler.reset()
    backend = functools.partial(compile_graph, report=report)
    compiled = wrap(torch.compile(function, backend=backend, fullgraph=True))
    with pypto_ops.profile() as profile:
        ours = compiled(*args)
    assert_same_results(ours, wrap(function), *args)
    names = sorted(x.name for x in profile.launches if "matmul" in x.name)
    listed = [x.source.partition("\ndef ")[2].partition("(")[0] for x in report.kernels]
    assert sorted(x for x in listed if "matmul" in x) == names
    return names


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def qkv(x, q, k, v, bias):
    return F.linear(x, q, bias) * 0.125, F.linear(x, k), F.linear(x, v).unflatten(-1, (2, -1))


GATED, QKV = [(2, 9, 40), (70, 40), (70, 40)], [(2, 9, 40), (70, 40), (33, 40), (18, 40), (70,)]


def test_gate_and_up_are_one_launch():
    assert kernels_of(gated, *bf16(*GATED)) == ["fused_matmul_pair"]


def test_q_k_and_v_are_one_launch():
    assert kernels_of(qkv, *bf16(*QKV)) == ["fused_matmuls"]


@pytest.mark.slow
def test_training_stores_both_products_and_merges_the_weights_gradients():
    names = kernels_of(gated, *bf16(*GATED), wrap=with_gradients)
    assert names == ["fused_matmul", "fused_matmul", "fused_matmul_pair", "fused_matmuls"]


@pytest.mark.parametrize(("function", "shapes"), [(gated, GATED), (qkv, QKV)])
@pytest.mark.slow
def test_symbolic_sizes_compile_once(function, shapes):
    report = Explanation()
    torch.compiler.reset()
    backend = functools.partial(compile_graph, report=report)
    compiled = torch.compile(function, backend=backend, dynamic=True)
    compiled(*bf16(*shapes))
    args = bf16(*(tuple(size + 2 for size in shape) for shape in shapes))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results(compiled(*args), function, *args)
    assert len(report.kernels) == 1


def _scaled_pair(x, w, w1, scale):
    return (F.linear(x, w) * scale / x.size(1)).tanh() * (F.linear(x, w1) * scale + x.size(0))


def _scaled_siblings(x, w, w1, scale):
    return F.linear(x, w) * scale / x.size(1), F.linear(x, w1) * scale + x.size(0)


@pytest.mark.parametrize("function", [_scaled_pair, _scaled_siblings])
@pytest.mark.slow
def test_each_product_keeps_its_run_time_scalars(function):
    args, report = bf16(*GATED, ()), Explanation()
    torch.compiler.reset()
    backend = functools.partial(compile_graph, report=report)
    assert_same_results(
        torch.compile(function, backend=backend, dynamic=True)(*args), function, *args
    )
    assert sum("def fused_matmul" in x.source for x in report.kernels) == 1


def _through_another_op(x, w, w1):
    return F.linear(x, w).cumsum(-1) * F.linear(x, w1)


def _as_a_weight(x, w, w1):
    return F.linear(x, F.linear(x, w[:40]).flatten(0, 1))


def _transposed_result(x, w, w1):
    first = F.linear(x[0], w[:9])
    return F.linear(x[0], w1[:9]) * first.t()


@pytest.mark.parametrize("function", [_through_another_op, _as_a_weight, _transposed_result])
def test_a_product_that_needs_all_of_another_stays_apart(function):
    torch.compiler.reset()
    report = Explanation()
    args = bf16(*GATED)
    ours = torch.compile(function, backend=functools.partial(compile_graph, report=report))(*args)
    assert_same_results(ours, function, *args)
    assert sum("def fused_matmul(" in x.source for x in report.kernels) == 2


def test_no_product_moves_across_a_write():
    def function(x, w, w1, writes):
        (first,) = fused([x, w], [], BARE)
        x.mul_(2) if writes else None
        return first, fused([x, w1], [], BARE)[0]

    for writes in (False, True):
        traced = functools.partial(function, writes=writes)
        graph = make_fx(lambda *x, f=traced: f(*x), tracing_mode="fake")(
            *bf16((9, 40), (40, 20), (40, 30))
        ).graph
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul_.Tensor):
            node.replace_all_uses_with(node.args[0])
        share_inputs(graph, None)
        assert len(graph.find_nodes(op="call_function", target=fused.default)) == 2 * writes


# The kernels


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (301, 530, 141), (5, 0, 7)])
@pytest.mark.parametrize("transposed", [(1, 1), pytest.param((1, 0), marks=pytest.mark.slow)])
def test_a_pair(host_target, m, k, n, transposed):
    a, *weights = bf16((m, k), *((n, k) if t else (k, n + 3) for t in transposed))
    b, b1 = (w.t() if t else w[:, :n] for w, t in zip(weights, transposed, strict=True))
    (ours,) = fused([a, b, b1], [], TIMES)
    assert_same_results(ours, lambda a, b, b1: (a @ b) * (a @ b1), a, b, b1)


def test_a_pair_of_which_one_weight_is_broadcast():
    a, b, b1 = bf16((3, 1, 20), (1, 20, 9), (3, 20, 9))
    (ours,) = fused([a, b.expand_as(b1), b1], [], TIMES)
    assert_same_results(ours, lambda a, b, b1: (a @ b) * (a @ b1), a, b, b1)


@pytest.mark.parametrize(
    ("m", "widths"),
    [(1, (1, 300, 2)), (150, (70, 0, 33)), (700, (1300, 513, 770)), (270, (3600, 255, 130))],
)
def test_siblings(host_target, m, widths):
    a, bias, *weights = bf16((m, 40), widths[:1], *((n, 40) for n in widths))
    args = [a, weights[0].t(), bias, a, weights[1].t(), a, weights[2].t()]
    ours = siblings(args, [], "\n".join([BIASED, BARE, BARE]))
    for y, w, b in zip(ours, weights, [bias, None, None], strict=True):
        exact = F.linear(a.double(), w.double(), None if b is None else b.double())
        assert_matches_eager(y, F.linear(a, w, b), exact)


def test_siblings_that_are_quicker_apart_are_planned_apart():
    def launches(m, k, *widths):
        a, *weights = (torch.empty(x, k, dtype=torch.bfloat16, device="meta") for x in (m, *widths))
        args = [x for weight in weights for x in (a, weight.t())]
        plan = make_plan(OPS["_fused_siblings"], (args, [], f"{BARE}\n{BARE}"), target_named("sim"))
        return len(plan.launches)

    assert launches(2048, 4096, 4096, 1024) == 1
    # The wide product fills its waves exactly, and the narrow one would add a wave.
    assert launches(2048, 8192, 7168, 8) == 2


@pytest.mark.parametrize(
    ("count", "specs", "message"),
    [
        (3, [BARE] * 2, "takes 4 tensors"),
        (10, [BARE] * 5, "spec"),
        (5, [BARE, TIMES], "cannot hold"),
    ],
)
def test_bad_arguments(count, specs, message):
    with pytest.raises(pypto_ops.PyptoError, match=message):
        siblings(bf16(*[(4, 4)] * count), [], "\n".join(specs))
