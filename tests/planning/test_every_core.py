"""The 950's plans, which share work between cores in ways that no other target does."""

import math

import pytest
import torch
from op_checks import check_gradients, check_outputs, transposed
from ops.test_attention import operands, sdpa
from support import check_op, randn

import pypto_ops
from pypto_ops.planning.policy.ascend import AscendPolicy
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.simulation import SimTarget

pytestmark = pytest.mark.usefixtures("fresh_plans", "poisoned_allocations")
ops, BF16 = torch.ops.pypto, torch.bfloat16


def launches_of(check, *args):
    with pypto_ops.profile() as profile:
        check(*args)
    return [launch.name for launch in profile.launches]


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


@pytest.mark.parametrize("cores", [3, 8, 28])
@pytest.mark.parametrize("tile", [(256, 48), (144, 256), (32, 64)], ids=str)
def test_waves_and_pieces_cover_the_output_once(tile, cores, monkeypatch):
    monkeypatch.setattr(AscendPolicy, "gemm_tile", lambda *_: (*tile, 70))
    monkeypatch.setattr(SimTarget, "workers", lambda *_: cores)
    x, weight, bias = whole(2, 417, 70), whole(2, 70, 263), whole(263)
    with pypto_ops.target("sim"):
        assert torch.equal(ops.matmul(x, weight), x @ weight)
        assert torch.equal(ops.linear(x, weight[0].t(), bias), x @ weight[0] + bias)


@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 20001, 1), (7, 9001, 530), (270, 12345, 33)])
def test_a_deep_narrow_product_is_split_along_k(m, k, n, layout):
    def check():
        expected = (x @ weight.t() + bias).relu() + residual
        assert torch.equal(ops.linear(x, weight, bias, "relu", residual), expected)

    x, weight, bias, residual = layout(whole(m, k)), layout(whole(n, k)), whole(n), whole(m, n)
    assert launches_of(check)[-1] == "sum_parts"


def test_a_split_product_matches_eager_and_repeats_its_bits():
    a, b = randn(3, 11, 16000, dtype=BF16), randn(16000, 40, dtype=BF16)
    assert launches_of(check_op, ops.matmul, torch.matmul, a, b) == ["matmul", "sum_parts"]
    with pypto_ops.target("sim"):
        assert torch.equal(ops.matmul(a, b), ops.matmul(a, b))


@pytest.mark.parametrize(
    "dtype", [BF16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_splits_the_keys(queries, dtype):
    q, k, v = operands(queries, 3001, dtype, heads=(6, 2), batches=1, value_size=40)
    shown = torch.rand(6, 1, 3001) < 0.7
    shown[0], shown[1, :, :2000], shown[2, :, 1:] = False, False, False  # whole parts are hidden
    names = launches_of(check_op, ops.attention, sdpa, q, k, v, shown)
    assert names == ["attention", "merge_parts"]


@pytest.mark.slow
def test_gradients_and_huge_masks_with_split_keys():
    q, k, v = operands(2, 2500, heads=(2, 1), batches=1)
    mask = torch.zeros(2, 2500)
    mask[0] = torch.finfo(torch.float32).min  # so all its keys weigh the same
    with pypto_ops.target("sim"):
        check_op(ops.attention, sdpa, q, k, v, mask)
        check_gradients(ops.attention, sdpa, q, k, v)
    assert "merge_parts" in launches_of(ops.attention, q, k, v, mask)


@pytest.mark.parametrize("cores", [1, 4, 28])
@pytest.mark.parametrize(("queries", "keys"), [(400, 400), (300, 20), (130, 700)])
def test_causal_jobs_run_on_from_one_to_the_next(queries, keys, cores, monkeypatch):
    monkeypatch.setattr(SimTarget, "workers", lambda *_: cores)
    with pypto_ops.target("sim"):
        check_op(ops.attention, sdpa, *operands(queries, keys, BF16, heads=(3, 1)), None, True)


def test_a_long_row_spans_cores():
    x = 3 * randn(2, 3, 50001).transpose(0, 1)
    x[0, 0, :30000], x[1, 0] = -math.inf, torch.finfo(torch.float32).min
    names = launches_of(check_op, ops.softmax, OPS["softmax"].eager, x)
    assert names == ["scan_softmax_parts", "write_softmax_parts"]
    x[0, 0], x[1, 0, -1], x[2, 0, 9000] = -math.inf, math.nan, math.inf
    with pypto_ops.target("sim"):
        torch.testing.assert_close(ops.softmax(x), x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("op", ["softmax", "rms_norm", "layer_norm", "add_rms_norm"])
def test_a_row_that_fits_the_ub_is_read_once(op):
    x, weight = randn(3, 8191, dtype=BF16), randn(8191, dtype=BF16)
    args = {"softmax": [x], "add_rms_norm": [x, x + 1, weight]}.get(op, [x, weight])
    with pypto_ops.profile() as profile:
        check_outputs(getattr(ops, op), OPS[op].eager, *args)
    (launch,) = profile.launches
    assert launch.block_dim == 3
    assert sum(x.op.definition.name == "load" for x in launch.spans) == 3 * len(args)


@pytest.mark.parametrize("size", [128, pytest.param(64, marks=pytest.mark.slow)])
def test_rope_moves_whole_rows(size):
    x, cos, sin = randn(2, 3, 77, size, dtype=BF16), *(randn(77, size, dtype=BF16) for _ in "cs")
    with pypto_ops.profile() as profile:
        check_op(ops.rope, OPS["rope"].eager, x, cos, sin)
        check_gradients(
            lambda x: ops.rope(x, cos, sin), lambda x: OPS["rope"].eager(x, cos.to(x), sin.to(x)), x
        )
    names = [x.op.definition.name for x in profile.launches[0].spans]
    assert names.count("load") == 3 * names.count("store")
    assert names.count("vector_function") == names.count("store")
