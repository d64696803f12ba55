import pytest
import torch
from support import randn

import pypto_ops
from pypto_ops.runtime.tally import tally

ops = torch.ops.pypto


def test_a_batch_of_inputs_is_one_launch():
    weight, before = randn(6, 5), tally.launches
    torch.vmap(torch.vmap(lambda x: ops.linear(x, weight)))(randn(2, 3, 4, 5))
    assert tally.launches == before + 1


def test_an_empty_batch():
    assert torch.vmap(ops.linear)(randn(0, 4, 5), randn(0, 6, 5)).shape == (0, 4, 6)


def test_backward_through_vmap():
    x, weights = randn(4, 5), randn(3, 6, 5).requires_grad_()
    torch.vmap(ops.linear, (None, 0))(x, weights).sum().backward()
    torch.testing.assert_close(weights.grad, x.sum(0).expand(3, 6, 5))


def test_the_batch_is_not_mistaken_for_a_samples_axis():
    with pytest.raises(pypto_ops.LaunchError, match="cannot multiply"):
        torch.vmap(ops.matmul)(randn(3), randn(3))
