import runpy
from pathlib import Path

import pytest
import torch

from pypto_ops.registry import define
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.tally import tally


@pytest.fixture(scope="module")
def segment_sum():
    """The op is gone again afterwards, so that the other tests see only the library's."""
    scope = torch.library._scoped_library("pypto", "FRAGMENT")
    with scope as library, pytest.MonkeyPatch.context() as patch:
        patch.setattr(define, "_library", library)
        runpy.run_path(str(Path(__file__).with_name("op.py")))
        yield torch.ops.pypto.segment_sum
        del OPS["segment_sum"]


@pytest.mark.usefixtures("poisoned_allocations", "fresh_plans")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("rows", "cols"), [(0, 5), (13, 300), (700, 257)])
def test_calls_one_to_four_each_start_from_zero(
    segment_sum, host_target, dtype, index_dtype, rows, cols
):
    planned = tally.plans
    for _ in range(4):
        x = torch.randint(-3, 4, (rows, cols)).to(dtype)  # whose sums are exact in any order
        segments = torch.randint(6, (rows,), dtype=index_dtype)
        expected = torch.zeros(7, cols).double().index_add(0, segments, x.double())
        assert torch.equal(segment_sum(x, segments, 7), expected.to(dtype))
    assert tally.plans == planned + 1
