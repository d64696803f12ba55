"""Reductions over any axes, and the ops that are spelled out as reductions and pointwise ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from catalog import graphs
from inductor.harness import assert_same_results, profiled, with_gradients
from inductor.test_integers import left, slow
from inductor.test_pointwise import fused, one_kernel
from support import randn

import pypto_ops
from pypto_ops.inductor import passes

pytestmark = pytest.mark.usefixtures("poisoned_allocations")
aten = torch.ops.aten


def cases(table, quick):
    return [name if name in quick else slow(name) for name in table]


ALONG_ROWS = {
    "var": lambda x: (x * 2).var(-1) + 1,
    "std_mean": lambda x: torch.std_mean(x, -1, correction=0, keepdim=True),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "normalize": lambda x: F.normalize(x + 1, dim=-1),
    "max": lambda x: (y := x * 2) - y.max(-1, keepdim=True).values,
    "norm of order 1": lambda x: torch.linalg.vector_norm(x, 1, -1),
    "one axis": lambda x: (y := x[0, 0] * 2) - y.mean(),
    "softmax backward": lambda x: aten._softmax_backward_data(x, x.abs(), -1, x.dtype),
    "log_softmax backward": lambda x: aten._log_softmax_backward_data(x, x, -1, x.dtype),
}


@pytest.mark.parametrize("name", cases(ALONG_ROWS, ["var", "log_softmax"]))
def test_each_is_one_kernel(name):
    x = randn(3, 67, 45, dtype=torch.bfloat16 if "softmax" in name else torch.float32)
    module = one_kernel(ALONG_ROWS[name], x)
    assert_same_results(module(x), ALONG_ROWS[name], x)
    assert left(module) == []


OTHER_AXES = {
    "a bias's gradient": lambda x: (x * 2).sum((0, 1)),
    "a mean down columns": lambda x: x.mean(0, keepdim=True),
    "a channel's gradient": lambda x: x.sum((0, 2)),
    "all axes": lambda x: x.square().mean(),
    "the largest": lambda x: x.max(),
    "a short axis": lambda x: x.view(3, 5, 14, 70).amax(1) + 1,
    "short rows": lambda x: x.view(3, 70, 10, 7).var((2, 3)),
    "an axis of one": lambda x: x.view(210, 70, 1).sum(-1),
    "a long row": lambda x: x.view(-1).repeat(64).mean(),
    "bool": lambda x: ((x > 0).sum(-1), (x > 2).any(-1), (x > -9).all()),
}


@pytest.mark.parametrize("name", cases(OTHER_AXES, ["a bias's gradient"]))
def test_other_axes_on_sim(name):
    x, function = randn(3, 70, 70) + 0.5, OTHER_AXES[name]
    module, _ = fused(function, x)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        ours = module(x)
    torch.testing.assert_close(ours, function(x), check_stride=True, rtol=1e-6, atol=3e-5)
    assert set(left(module)) <= {"aten.repeat.default"}


def test_a_variance_does_not_cancel():
    x = torch.stack([torch.full((999,), 0.1), randn(999) + 1e5])
    variance = one_kernel(lambda x: x.var(-1), x)(x)
    torch.testing.assert_close(variance, x.double().var(-1).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["log_softmax", slow("logsumexp"), slow("var")])
def test_special_values(name):
    x = randn(6, 45).bfloat16()
    x[0], x[1, 3], x[2, 3], x[3, 3] = -math.inf, -math.inf, math.inf, math.nan
    ours = one_kernel(ALONG_ROWS[name], x)(x)
    torch.testing.assert_close(ours, ALONG_ROWS[name](x), equal_nan=True)


LOSSES = {
    "mse": F.mse_loss,
    "l1": lambda x, y: F.l1_loss(x, y, reduction="sum"),
    "smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.3),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none", delta=0.5),
    "bce": lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach(), pos_weight=y[0].detach()),
    "kl": lambda x, y: F.kl_div(x.log_softmax(-1), y.detach(), reduction="batchmean"),
}


@pytest.mark.parametrize("name", cases(LOSSES, ["mse"]))
def test_a_loss_and_its_gradients(name, monkeypatch):
    modules, optimize = [], passes.optimize
    monkeypatch.setattr(
        passes, "optimize", lambda x, report: (optimize(x, report), modules.append(x))
    )
    args = randn(9, 70), torch.rand(9, 70)
    ours = with_gradients(graphs.compiled(LOSSES[name]))(*args)
    torch.testing.assert_close(ours, with_gradients(LOSSES[name])(*args))
    assert [left(module) for module in modules] == [[], []]


@pytest.mark.slow
def test_symbolic_sizes(op_by_op):
    def function(x):
        return x.var(-1), x.mean((0, 1)), F.mse_loss(x, x * 2)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="pypto", dynamic=True, fullgraph=True)
    compiled(randn(3, 5, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours, calls = profiled(compiled, x := randn(4, 9, 70))
    torch.testing.assert_close(ours, function(x))
    assert not any(calls[f"aten::{name}"] for name in ("var", "mean", "sum", "mse_loss")), calls


LEFT = {
    "no indices": lambda x: x.max(-1),
    "degrees of freedom": lambda x: x.var(-1, correction=12),
    "other axes up to 8": lambda x: x.amax(0),
    "order 1, 2 and infinity": lambda x: torch.linalg.vector_norm(x, 3),
    "not dense": lambda x: x[:, ::2].logsumexp(-1),
    "beta is not positive": lambda x: torch.ops.aten.smooth_l1_loss(x, x.t(), 1, 0.0),
    "float64": lambda x: x.sum(0, dtype=torch.float64),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("reason", LEFT)
def test_an_op_that_kernels_cannot_take_stays_whole(reason):
    _, report = fused(LEFT[reason], randn(12, 12))
    assert not report.kernels and any(reason in text for _, text in report.skipped), report.skipped


@pytest.mark.parametrize("base", [0.999, slow(7.3)])
def test_a_power_of_a_number(base):
    x = torch.linspace(-80, 80, 4001) / math.log(base)
    x = torch.cat([x, torch.tensor([0, math.inf, -math.inf, math.nan, 3e38, -3e38])])
    ours, exact = one_kernel(lambda x: base**x, x)(x), base ** x.double()
    torch.testing.assert_close(ours, exact.float(), rtol=3 * 2**-23, atol=0, equal_nan=True)


OPTIMIZERS = {
    "AdamW": lambda x: torch.optim.AdamW(x, foreach=True),
    "AdamW, one by one": lambda x: torch.optim.AdamW(x, torch.tensor(0.1), foreach=False),
    "SGD": lambda x: torch.optim.SGD(x, 0.1, 0.9, weight_decay=0.1, nesterov=True, foreach=True),
}


@pytest.mark.parametrize("name", cases(OPTIMIZERS, ["AdamW"]))
def test_an_optimizers_step_is_all_kernels(name, monkeypatch):
    modules, optimize = [], passes.optimize
    monkeypatch.setattr(
        passes, "optimize", lambda x, report: (optimize(x, report), modules.append(x))
    )
    ours = [randn(9, 70), randn(5)]
    eager = [x.clone() for x in ours]
    optimizer, reference = OPTIMIZERS[name](ours), OPTIMIZERS[name](eager)
    compiled = graphs.compiled(lambda: optimizer.step())
    for step in (optimizer.step, compiled, compiled):
        for x, y in zip(ours, eager, strict=True):
            x.grad = y.grad = torch.randn_like(x)
        step()
        reference.step()
    torch.testing.assert_close(ours, eager)
    assert [left(module) for module in modules] == [[]]
