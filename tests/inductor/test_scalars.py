"""Scalars that are known only at run time join a kernel."""

import pytest
import torch
from catalog import graphs
from inductor.harness import assert_same_results, aten_launches, profiled
from inductor.test_integers import left, slow
from inductor.test_pointwise import one_kernel
from support import randn

import pypto_ops
from pypto_ops.runtime.tally import tally

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


def pointwise(x, s):
    return torch.where(x > 0, s, s - x) * s


def by_rows(x, s):
    return x * (s / (x * s).amax(-1, keepdim=True)), (x * s).sum(-1) + s


def epilogue(x, s):
    return (x @ x.t()) * s


@pytest.mark.parametrize(
    "function, dtype",
    [
        (pointwise, torch.bfloat16),
        (epilogue, torch.float32),
        slow(by_rows, torch.float32),
        slow(epilogue, torch.float16),
        slow(pointwise, torch.int64),
    ],
)
def test_a_tensor_with_no_axes_is_read_where_it_is(function, dtype):
    x, s = randn(70, 37), torch.tensor(3).to(dtype)
    module = graphs.compiled(function)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        module(x, s)
        plans = tally.plans
        ours, calls = profiled(module, x, s := s + 2)
    assert_same_results(ours, function, x, s)
    assert tally.plans == plans and not calls["aten::copy_"] and not calls["aten::mul"], calls


@pytest.mark.slow
def test_an_expanded_one():
    def function(x, s):
        return (x > 0) & s.expand(x.shape)

    x = randn(5, 7)
    module = one_kernel(function, x, torch.tensor([True]))
    module(x, torch.tensor([True]))
    for s in torch.tensor([[True], [False]]):
        ours, calls = profiled(module, x, s)
        assert torch.equal(ours, function(x, s)) and not calls["aten::copy_"]


def test_a_double_is_filled_in_once_for_all_of_its_users():
    def function(x, y, rate):
        return x - rate * x, y * rate

    args = randn(5, 7), randn(9), torch.tensor(0.1, dtype=torch.float64)
    module = pypto_ops.fuse(torch.export.export(Wrapped(function), args)).module()
    assert_same_results(module(*args), function, *args)
    assert [x for x in left(module) if "assert" not in x] == ["aten.fill.Tensor"]


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_symbolic_numbers(op_by_op):
    def function(x, past, scale):
        positions = torch.arange(past, past + x.size(1))
        return x / x.size(1) * scale + positions, torch.full((x.size(0), 3), past)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="pypto", dynamic=True, fullgraph=True)
    compiled(randn(5, 7), 11, 0.3)
    args = randn(6, 9), 2**40 + 1, 0.7
    with torch.compiler.set_stance("fail_on_recompile"):
        ours, calls = profiled(compiled, *args)
    torch.testing.assert_close(ours, function(*args))
    assert not any(calls[f"aten::{name}"] for name in ("arange", "div", "add", "mul")), calls


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, dtype",
    [
        (lambda x, n: x.clamp(max=n), torch.int32),
        (lambda x, n: torch.full_like(x, n) + x, torch.int32),
        (lambda x, n: x.masked_fill(x > 0, n), torch.float16),
    ],
)
def test_a_symbolic_number_that_overflows_is_refused(function, dtype, op_by_op):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="pypto", dynamic=True, fullgraph=True)
    x = torch.arange(-3, 9).to(dtype)
    assert torch.equal(compiled(x, 4), function(x, 4)) and not aten_launches(compiled, x, 4)
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, 2**32 + 1)


@pytest.mark.parametrize(
    "batch, dtype", [((3,), torch.bfloat16), slow((), torch.float32), slow((2, 3, 2), torch.half)]
)
def test_an_epilogue_reads_per_row_inputs_where_they_are(batch, dtype):
    def function(x, w, scale, keep):
        return torch.where(keep, (x @ w) * scale, -1)

    x, w = randn(*batch, 70, 8, dtype=dtype), randn(8, 300, dtype=dtype)
    args = (
        x,
        w,
        randn(*batch[1:2], *[1] * len(batch[2:]), 70, 3, dtype=dtype)[..., 1:2],
        x[..., :1] > 0,
    )
    module = one_kernel(function, *args)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        module(*args)
        ours, calls = profiled(module, *args)
    assert_same_results(ours, function, *args)
    assert not calls["aten::copy_"], calls
