import pytest
import torch
import torch.nn.functional as F
from op_checks import check_gradients, check_outputs
from support import randn

import pypto_ops  # noqa: F401

ops = torch.ops.pypto


def ours(x, weight, bias, other):
    hidden = ops.linear(x, weight, bias, "gelu")
    return ops.matmul(hidden, other), ops.linear(hidden, weight.t(), residual=x)


def eager(x, weight, bias, other):
    hidden = F.gelu(F.linear(x, weight, bias))
    return hidden @ other, F.linear(hidden, weight.t()) + x


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, "aot_eager")],
)
def test_fp32_weights(dtype, backend):
    autocast = torch.autocast("cpu", dtype)
    function = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    args = randn(30, 40), randn(70, 40) / 6, randn(70), randn(70, 20)
    check_outputs(autocast(function), autocast(eager), *args)
    check_gradients(autocast(function), autocast(eager), *args)


def test_backward_inside_the_autocast_region():
    x, weight = randn(30, 40).requires_grad_(), randn(70, 40).requires_grad_()
    out = ops.linear(x, weight, activation="silu")
    (expected,) = torch.autograd.grad(out.sum(), x, retain_graph=True)
    with torch.autocast("cpu"):
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], expected)
