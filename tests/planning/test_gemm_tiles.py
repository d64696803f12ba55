"""The tiles chosen for Ascend, judged by the simulator's estimate. Nothing here is timed."""

import pytest
import torch

import pypto_ops
from pypto_ops.planning.policy.ascend import AscendPolicy
from pypto_ops.runtime.plan_cache import plans

pytestmark = pytest.mark.usefixtures("fresh_plans")


def estimate(m, k, n):
    x, weight, bias = (torch.zeros(shape).half() for shape in [(m, k), (n, k), (n,)])
    with pypto_ops.profile() as profile:
        torch.ops.pypto.linear(x, weight, bias, "gelu")
    plans.clear()
    return profile.launches[0]


@pytest.mark.parametrize(
    "sizes", [(512, 768, 768), pytest.param((2048,) * 3, marks=pytest.mark.slow)]
)
def test_no_usual_tile_does_much_better(sizes, monkeypatch):
    chosen = estimate(*sizes).microseconds
    for tile in [(256, 256), (128, 256), (256, 128), (128, 128), (64, 128)]:
        monkeypatch.setattr(AscendPolicy, "gemm_tile", lambda *_, tile=tile: (*tile, sizes[1]))
        assert chosen <= 1.05 * estimate(*sizes).microseconds, tile


@pytest.mark.parametrize(("n", "is_transposed"), [(4096, True), (14336, False)])
def test_few_rows_stream_their_weights_near_the_rate_of_hbm(n, is_transposed):
    x, weight = torch.zeros(16, 2048).half(), torch.zeros(2048, n).half()
    with pypto_ops.findings("off"), pypto_ops.profile() as profile:
        torch.ops.pypto.matmul(x, weight.view(n, -1).t() if is_transposed else weight)
    assert profile.launches[0].roofline >= 0.92 * profile.microseconds
