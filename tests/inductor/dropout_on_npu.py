"""Attention's dropout on the stand-in. `test_attention_options.py` runs this in its own process."""

import pytest
import torch
from inductor.claiming import compiled_and_report, ops_of
from inductor.test_attention_options import DROPPED, check_dropout
from support import randn
from torch.utils.checkpoint import checkpoint

from pypto_ops.inductor.backend import compile_graph


@pytest.mark.parametrize("name", DROPPED)
def test_dropout(name):
    check_dropout(DROPPED[name], "npu")


def test_a_checkpoint_around_a_compiled_function():
    compiled = torch.compile(DROPPED["sdpa"], backend="pypto")
    x, grads = randn(2, 2, 9, 24).npu().requires_grad_(), []
    for function in (compiled, lambda *x: checkpoint(compiled, *x, use_reentrant=False)):
        torch.manual_seed(1)
        grads += torch.autograd.grad(function(x, x, x).sum(), x)
    torch.testing.assert_close(*grads)


def test_inside_a_torch_module():
    module, x = torch.nn.MultiheadAttention(32, 2, 0.5).npu(), randn(9, 2, 32).npu()
    compiled, report = compiled_and_report(
        lambda x: module(x, x, x, need_weights=False)[0], compile_graph
    )
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert ops_of(report) == ["attention"]
    assert torch.equal(first, compiled(x)) and not torch.equal(first, second)
