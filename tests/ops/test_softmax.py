import pytest
import torch
from op_checks import LAYOUTS, check_gradients, opcheck
from support import FLOATS, check_op, randn

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device")
softmax = torch.ops.pypto.softmax


def reference(x, dim=-1):
    return torch.softmax(x, dim)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(131, 19), (3, 23, 1000), (3, 4097), (2, 150_000)])
def test_values_and_gradients(shape, dtype):
    x = 3 * randn(*shape, dtype=dtype)
    check_op(softmax, reference, x)
    check_gradients(softmax, reference, x)


@pytest.mark.parametrize("shape", [(), (1,), (70, 1), (9, 32), (5, 4096), (0, 5), (5, 0)])
def test_edge_sizes(shape):
    check_op(softmax, reference, randn(*shape))
    check_gradients(softmax, reference, randn(*shape))


@pytest.mark.parametrize("dim", [0, 1, 2, -2])
def test_any_axis_gives_a_contiguous_result(dim):
    for _ in range(2):
        x = randn(7, 9, 11)
        check_op(softmax, reference, x, dim)
        check_gradients(softmax, reference, x, dim)
        assert softmax(x, dim).is_contiguous()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    check_op(softmax, reference, layout(randn(2, 3, 9, 21)))


def test_leading_axes_that_do_not_collapse():
    check_op(softmax, reference, randn(3, 4, 5, 6, 21)[:, 1:, 1:, 1:])


@pytest.mark.parametrize("cols", [20, 9000])
def test_masked_and_extreme_rows(cols):
    x = randn(8, cols)
    x[0, :-1] = -torch.inf
    x[1] = -torch.inf
    x[2] = torch.finfo(x.dtype).min
    x[3, 3] = torch.inf
    x[4, -1] = torch.nan
    x[5] *= 1e30
    x[6] -= 1e4
    torch.testing.assert_close(softmax(x), reference(x), equal_nan=True, rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize("dim", [0, -1])
def test_opcheck(dim):
    opcheck(softmax, randn(5, 4).t(), dim)


def test_bad_input():
    with pytest.raises(pypto_ops.LaunchError, match="dim from -2 to 1, got 2"):
        softmax(randn(2, 3), 2)
    with pytest.raises(TypeError, match="int64"):
        softmax(torch.arange(3))


def test_a_second_derivative_is_refused():
    x = randn(2, 3).requires_grad_()
    (grad,) = torch.autograd.grad(softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(pypto_ops.LaunchError, match="no derivative"):
        grad.sum().backward()
