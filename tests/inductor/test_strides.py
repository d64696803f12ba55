"""Ops whose traced strides are not those of their real results."""

import pytest
import torch

pytestmark = pytest.mark.usefixtures("op_by_op")


def test_a_write_through_a_transpose():
    def function(x, index):
        x.mT.index_copy_(0, index, torch.ones(2, 4, 6))
        return x.view(-1, 4).flip(0), x.flip(0)

    x, index = torch.randn(5, 6, 4), torch.tensor([3, 1])
    ours, eager = (
        f(x.clone(), index) for f in (torch.compile(function, backend="pypto"), function)
    )
    torch.testing.assert_close(ours, eager, check_stride=True)


def test_a_sum_of_a_result_that_is_traced_as_contiguous():
    def function(x, index):
        return x.index_fill(0, index, 1.0).sum()

    args = torch.randn(5, 6, 8)[..., 4:].mT, torch.tensor([3, 1])
    torch.testing.assert_close(torch.compile(function, backend="pypto")(*args), function(*args))
