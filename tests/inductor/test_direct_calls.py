import pytest
import torch
from inductor.harness import assert_same_results, profiled
from support import randn
from torch._inductor.utils import run_and_get_code

import pypto_ops
from pypto_ops.inductor.direct_calls import call_site


def layer(x, weight):
    return torch.ops.pypto.softmax((x @ weight).relu(), dim=0)


def eager_layer(x, weight):
    return (x @ weight).relu().softmax(0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_profiler_brings_back_the_dispatcher(dynamic, monkeypatch):
    compiled, weight = torch.compile(layer, backend="pypto", dynamic=dynamic), randn(24, 40)
    compiled(randn(9, 24), weight)
    with monkeypatch.context() as patch:
        patch.setattr(torch.ops.pypto.fused.default, "_op", None)
        for rows in (9, 33, 9) if dynamic else (9, 9):
            x = randn(rows, 24)
            assert_same_results(compiled(x, weight), eager_layer, x, weight)
    assert profiled(compiled, x, weight)[1]["pypto::fused"] == 1


def test_a_scalar_that_changes_between_calls():
    compiled = torch.compile(lambda x, n: torch.ops.pypto.add(x, x, n), backend="pypto")
    x = torch.ones(4, 8)
    for n in (2, 3, 4, 5):
        assert torch.equal(compiled(x, n), x + n)


def test_a_call_follows_the_target():
    compiled, x, weight = torch.compile(torch.mm, backend="pypto"), randn(9, 24), randn(24, 40)
    compiled(x, weight)
    with pypto_ops.profile() as profile:
        assert_same_results(compiled(x, weight), torch.mm, x, weight)
    assert "fused_matmul" in str(profile)


def test_inputs_that_were_one_tensor_at_first():
    call = call_site("add")
    x, y = randn(5, 7), randn(5, 7)
    for a, b in [(x, x), (x, x), (x, y), (y, x), (y, y)]:
        assert torch.equal(call(a, b), a + b)


def test_stock_inductor_keeps_to_the_dispatcher():
    torch.compile(torch.mm, backend="pypto")(randn(9, 24), randn(24, 40))
    _, (code,) = run_and_get_code(torch.compile(lambda x: torch.ops.pypto.softmax(x)), randn(3, 5))
    assert "= torch.ops.pypto.softmax.default(" in code
