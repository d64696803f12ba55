import pytest
import torch
from op_checks import (
    REPEATS,
    check_gradients,
    check_vmap_of_shapes,
    opcheck_with_private_ops,
)
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
softmax = torch.ops.pypto.softmax


reference = OPS["softmax"].eager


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


@pytest.mark.parametrize("layout", REPEATS)
def test_strides_of_zero(layout):
    check_op(softmax, reference, layout(randn(2, 3, 9, 21)))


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


def test_opcheck_along_the_first_axis():
    opcheck_with_private_ops(softmax, randn(5, 4).t(), 0)


def test_vmap_of_a_scalar_and_along_the_first_axis():
    check_vmap_of_shapes(softmax, ())
    check_vmap_of_shapes(lambda x: softmax(x, 0), (4, 5))


@pytest.mark.cpu_only
def test_rows_in_segments_are_clean_under_sim():
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check_gradients(softmax, reference, randn(3, 4099))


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
