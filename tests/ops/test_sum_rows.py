import pytest
import torch
from op_checks import LAYOUTS
from support import FLOATS, check_op, randn

pytestmark = pytest.mark.usefixtures("each_device")
sum_rows = torch.ops.pypto._sum_rows


def reference(x):
    return x.sum(0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (17, 257), (20_001, 70), (0, 3), (3, 0)])
def test_accuracy(shape, dtype):
    check_op(sum_rows, reference, randn(*shape, dtype=dtype))


@pytest.mark.parametrize("shape", [(512, 1), (300_000, 1), (4096, 3), (1001, 5), (5000, 300)])
def test_every_row_counts_once(shape):
    x = torch.randint(-3, 4, shape).float()
    assert torch.equal(sum_rows(x), x.sum(0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    x = layout(torch.randint(-3, 4, (1024, 20)).float())
    assert torch.equal(sum_rows(x), x.sum(0))
