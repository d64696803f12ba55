"""`torch.compile(backend="pypto")` on the triton target."""

import copy

import pytest
import torch
from catalog import graphs
from inductor.gpt import TOKENS, Layer
from inductor.harness import assert_no_aten_products, profiled
from op_checks import assert_all_match
from support import FLOATS, check_op, randn

pytestmark = pytest.mark.usefixtures("on_triton", "op_by_op")


def train(block, x):
    x = x.detach().requires_grad_()
    out = block(x)
    return out, torch.autograd.grad(out, [x, *block.parameters()], x.detach().flip(0))


def check_block(dtype, written_out):
    torch.compiler.reset()
    block, x = Layer(32, written_out).to(dtype), randn(2, TOKENS, 32, dtype=dtype)
    compiled = torch.compile(block, backend="pypto", fullgraph=True)
    exact = train(copy.deepcopy(block).double(), x.double())
    assert_all_match(train(compiled, x), train(block, x), exact)
    _, calls = profiled(train, compiled, x)
    assert calls["pypto::_attention_forward"] == calls["pypto::_attention_backward"] == 1
    # On the route for an NPU, q, k and v are one call, and so are their weights' gradients.
    assert calls["pypto::fused"] + 3 * calls["pypto::_fused_siblings"] >= 3 * 6
    assert_no_aten_products(calls)


def test_a_transformer_block_forward_and_backward():
    check_block(torch.bfloat16, written_out=False)


@pytest.mark.slow
def test_a_transformer_block_beside_inductor(monkeypatch):
    monkeypatch.setattr("pypto_ops.inductor.backend.suits_inductor", lambda *_: True)
    check_block(torch.float32, written_out=True)


@pytest.mark.slow
@pytest.mark.parametrize("graph", graphs.FLOAT_GRAPHS)
def test_generated_kernels(graph):
    dtype = FLOATS[graphs.FLOAT_GRAPHS.index(graph) % len(FLOATS)]
    check_op(graphs.compiled(graph), graph, *graphs.inputs(dtype))
