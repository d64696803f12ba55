import pytest
import torch
from op_checks import (
    LAYOUTS,
    check_gradients,
    check_vmap_of_shapes,
    opcheck,
    transposed,
)
from support import FLOATS, check_op, randn

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device")
matmul = torch.ops.pypto.matmul

RANKS = [
    ((70,), (70,)),
    ((70,), (70, 90)),
    ((90, 70), (70,)),
    ((70,), (3, 70, 30)),
    ((3, 30, 70), (70,)),
    ((3, 17, 20), (20, 9)),
    ((17, 20), (3, 20, 9)),
    ((2, 3, 17, 20), (2, 3, 20, 9)),
    ((2, 1, 17, 20), (3, 20, 9)),
    ((2, 1, 3, 1, 5, 20), (2, 1, 4, 20, 9)),
    ((4, 1, 20), (20, 19)),
    ((0, 5), (5, 3)),
    ((4, 0), (0, 3)),
    ((2, 4, 0), (2, 0, 3)),
    ((4, 5), (5, 0)),
    ((0, 4, 5), (5, 3)),
    ((0,), (0,)),
]


def whole(*shape, dtype=torch.float32):
    """Small integers, whose products sum exactly in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def whole_like(x):
    return whole(*x.shape, dtype=x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 1, 1),
        (1, 515, 70),
        (70, 1, 3),
        (67, 300, 1),
        (9, 33, 17),
        (257, 131, 259),
        (16, 256, 32),
    ],
)
def test_tails(m, k, n, dtype):
    a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
    expected = (a.double() @ b.double()).to(dtype)
    for left, right in [(a, b), (a, transposed(b)), (transposed(a), b)]:
        assert torch.equal(matmul(left, right), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 4099, 100), (70, 4099, 90), (300, 70, 290)])
def test_accuracy(m, k, n, dtype):
    a, b = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)
    check_op(matmul, torch.matmul, a, b)
    check_op(matmul, torch.matmul, a, transposed(b))


@pytest.mark.parametrize("shapes", RANKS)
def test_ranks_batches_and_empty_operands(shapes):
    a, b = (whole(*shape) for shape in shapes)
    assert torch.equal(matmul(a, b), a @ b)
    check_gradients(matmul, torch.matmul, a, b, seed=whole_like)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("sizes", [(11, 19, 13), (1, 19, 1), (11, 1, 13)])
def test_strides(left, right, sizes):
    m, k, n = sizes
    a, b = left(whole(2, 3, m, k)), right(whole(2, 3, k, n))
    assert torch.equal(matmul(a, b), a @ b)
    assert torch.equal(matmul(a, b[0, 0]), a @ b[0, 0])


def test_overlapping_rows():
    a, b = whole(40).unfold(0, 9, 1), whole(9, 5)
    assert torch.equal(matmul(a, b), a @ b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients(dtype):
    check_gradients(matmul, torch.matmul, randn(3, 20, 50, dtype=dtype), randn(50, 9, dtype=dtype))


def test_second_derivative():
    def second(product):
        torch.manual_seed(0)
        a, b = whole(5, 7).requires_grad_(), whole(7, 3).requires_grad_()
        (grad,) = torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(grad.sum(), b)[0]

    assert torch.equal(second(matmul), second(torch.matmul))


def test_nan_stays_in_its_row_and_column():
    a, b = whole(19, 21), whole(21, 23)
    a[18, 20], b[20, 22] = torch.nan, torch.inf
    torch.testing.assert_close(matmul(a, b), a @ b, equal_nan=True)


def test_opcheck_of_a_vector():
    opcheck(matmul, randn(5), randn(2, 5, 3))


@pytest.mark.parametrize(
    "shapes", [[(4, 5), (2, 5, 6)], [(5,), (2, 5, 6)], [(2, 4, 5), (5,)], [(5,), (5,)]]
)
def test_vmap_of_other_ranks(shapes):
    check_vmap_of_shapes(matmul, *shapes)


@pytest.mark.parametrize("shapes", [((2, 3), (4, 5)), ((), (3,)), ((2, 3, 4), (3, 4, 5))])
def test_bad_shapes(shapes):
    with pytest.raises(pypto_ops.LaunchError, match="shapes"):
        matmul(*(randn(*shape) for shape in shapes))


def test_bad_dtypes():
    with pytest.raises(TypeError, match=r"a is torch.float32, b is torch.float16"):
        matmul(randn(2, 2), randn(2, 2).half())
    with pytest.raises(TypeError, match="float64"):
        matmul(randn(2, 2).double(), randn(2, 2).double())
