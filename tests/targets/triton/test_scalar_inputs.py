"""Generated kernels that read one number in all, or one for each row."""

import pytest
import torch
from catalog import graphs
from catalog.value_graphs import per_row, scalars
from inductor.harness import assert_same_results
from inductor.test_pointwise import fused

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_triton")]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("graph", [scalars, per_row])
def test_they_match_eager(graph, dtype):
    args = graphs.inputs(dtype)
    module, report = fused(graph, *args)
    assert_same_results(module(*args), graph, *args)
    assert any("_value" in x.source or "first_column" in x.source for x in report.kernels)
