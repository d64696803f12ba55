import pytest
import torch
from op_checks import check_gradients, check_npu_peers, check_outputs, gradients
from support import randn, whole

import pypto_ops
from pypto_ops.planning.policy.base import Policy
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.simulation import SimTarget

moe_unpermute, reference = torch.ops.pypto.moe_unpermute, OPS["moe_unpermute"].reference


def operands(tokens=9, top_k=2, width=5):
    index = torch.randperm(tokens * top_k).view(tokens, top_k)
    return [whole(tokens * top_k, width), index, whole(tokens, top_k)]


def check_exactly(*args):
    expected = reference(*args)
    assert torch.equal(moe_unpermute(*args), expected)
    seeds = [whole(*expected.shape)]
    assert all(map(torch.equal, *(gradients(op, args, seeds) for op in (moe_unpermute, reference))))


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(
    "sizes",
    [(23, 3, 4101), (150, 7, 3), (2, 1024, 1), (1, 1, 1), (9, 2, 0), (9, 0, 5), (0, 2, 5)],
    ids=str,
)
def test_awkward_sizes(sizes):
    check_exactly(*operands(*sizes))


@pytest.mark.usefixtures("fresh_plans")
def test_a_run_of_weights_can_end_inside_a_token(monkeypatch):
    monkeypatch.setattr(SimTarget, "workers", lambda *_: 2)
    args = operands(3, 300, 2050)
    with pypto_ops.target("sim"):
        assert torch.equal(moe_unpermute(*args), reference(*args))


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("count", [3, 18, 50])
def test_rows_may_be_used_several_times_or_never(count):
    rows, index = whole(count, 2100), torch.randint(1, count, (9, 2))
    rows[0] = torch.nan
    check_exactly(rows, index, whole(9, 2))


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(
    "weight_dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_half_precision_rows(weight_dtype):
    index = torch.randperm(160, dtype=torch.int32).view(20, 8)
    args = randn(160, 300, dtype=torch.bfloat16), index, randn(20, 8, dtype=weight_dtype)
    check_outputs(moe_unpermute, reference, *args)
    check_gradients(moe_unpermute, reference, *args)


BAD_ROWS = [-1, 18, 2**32 + 1]


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("row", BAD_ROWS)
def test_an_index_out_of_range_is_an_error_on_any_call(row):
    args = operands()
    for _ in range(3):
        moe_unpermute(*args)
    args[1][7, 1] = row
    with pytest.raises(pypto_ops.LaunchError, match="past the last row"):
        moe_unpermute(*args)


@pytest.mark.usefixtures("fresh_plans")
def test_without_traps_a_bad_index_is_left_out(monkeypatch):
    def leaving_out(rows, index, weights):
        return reference(rows, index.clamp(0, 17), weights * (index >= 0) * (index < 18))

    monkeypatch.setattr(Policy, "can_trap", False)
    args, seeds = operands(), [whole(9, 5)]
    args[1][2:5, 0] = torch.tensor(BAD_ROWS)
    assert torch.equal(moe_unpermute(*args), leaving_out(*args))
    assert all(map(torch.equal, *(gradients(f, args, seeds) for f in (moe_unpermute, leaving_out))))


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda rows: rows[0], r"needs rows \[R, H\]"),
        (1, torch.Tensor.float, "index in int32 or int64"),
        (2, lambda weights: weights[:, :1], r"got \[18, 5\], \[9, 2\], \[9, 1\]"),
        (2, torch.Tensor.double, "weights in fp32, bf16 or fp16"),
    ],
)
def test_bad_operands(position, spoil, message):
    args = operands()
    args[position] = spoil(args[position])
    with pytest.raises(pypto_ops.LaunchError, match=message):
        moe_unpermute(*args)


def test_too_many_choices():
    with pytest.raises(pypto_ops.LaunchError, match="at most 1024 rows for each token"):
        moe_unpermute(*operands(1, 1025))


def test_the_npu_peer():
    def unpermute(permuted_tokens, sorted_indices, probs=None):
        assert (sorted_indices.dim(), sorted_indices.dtype) == (1, torch.int32)
        terms = permuted_tokens[sorted_indices] * probs.reshape(-1, 1)
        return terms.unflatten(0, probs.shape).sum(1)

    check_npu_peers("moe_unpermute", npu_moe_token_unpermute=unpermute)
