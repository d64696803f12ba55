import math

import pytest
import torch
from op_checks import check_gradients, check_npu_peers, gradients, opcheck_with_private_ops
from support import FLOATS, check_op, randn, to_double

import pypto_ops
from pypto_ops.planning.policy.ascend import SimPolicy
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.plan import Copy
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.tally import tally

pytestmark = pytest.mark.usefixtures("each_device")
cross_entropy, reference = torch.ops.pypto.cross_entropy, OPS["cross_entropy"].eager
REDUCTIONS = ["mean", "sum", "none"]


def targets(*shape, classes, ignored=-100):
    """The first and the last class are among them, if there is room."""
    target = torch.randint(classes, shape)
    flat = target.view(-1)
    flat[:1], flat[1:2], flat[2::3] = classes - 1, 0, ignored
    return target


def check(*args):
    check_op(cross_entropy, reference, *args)
    check_gradients(cross_entropy, reference, *args)


def assert_same(op, reference, *args):
    """For results that may not be finite."""
    expected = reference(*args)
    torch.testing.assert_close(op(*args), expected, equal_nan=True)
    seeds = [torch.ones_like(expected)]
    exact = [x.float() for x in gradients(reference, map(to_double, args), seeds)]
    torch.testing.assert_close(gradients(op, args, seeds), exact, equal_nan=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_options(dtype, reduction, smoothing):
    logits = 3 * randn(2, 7, 8300, dtype=dtype)
    check(logits, targets(2, 7, classes=8300), -100, reduction, smoothing)


@pytest.mark.usefixtures("host_target")
@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(70,), (4, 1), (301, 3), (5, 8192), (5, 8193), (4, 40001)])
def test_sizes(shape):
    check(3 * randn(*shape), targets(*shape[:-1], classes=shape[-1]).int(), -100, "mean", 0.2)


def test_a_mean_of_many_rows():
    check(randn(40001, 5), targets(40001, classes=5))


def test_targets_at_the_edges_of_parts():
    check(randn(4, 16385), torch.tensor([8191, 8192, 16383, 16384]), -100, "none")


@pytest.mark.parametrize("ignored", [0, 4, -1, 2**40])
def test_any_ignore_index(ignored):
    check(randn(20, 9), targets(20, classes=9, ignored=ignored), ignored, "mean", 0.1)


def test_logits_far_from_zero():
    check(randn(70, 9000) + 1e4, targets(70, classes=9000), -100, "none", 0.5)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_logits_that_are_not_finite(smoothing):
    logits, target = randn(9, 9000), torch.tensor([8999, 0, 5, 5, 5, 5, -100, -100, 8999])
    logits[:2, :8192], logits[2], logits[3, 9], logits[4, 8500] = (
        -math.inf,
        -math.inf,
        1e38,
        math.inf,
    )
    logits[5, 8500], logits[6], logits[7, 3] = math.nan, -math.inf, math.nan
    logits[8, :8192] = torch.finfo(torch.float32).min
    assert_same(cross_entropy, reference, logits, target, -100, "none", smoothing)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(5, 9), (0, 9), (2, 0, 9), (5, 0)])
def test_no_live_row(shape, reduction):
    args = randn(*shape), torch.full(shape[:-1], -100), -100, reduction
    assert_same(cross_entropy, reference, *args, 0.1 if shape[-1] else 0.0)


@pytest.mark.cpu_only
def test_shifted_logits_are_not_copied():
    logits, target = randn(3, 8, 50)[:, :-1], targets(3, 7, classes=50)
    check(logits, target)
    plan = make_plan(OPS["_cross_entropy_forward"], [logits, target, -100, 0], target_named("cpu"))
    assert not any(isinstance(step, Copy) for step in plan.steps)


def test_one_plan_serves_any_targets():
    logits = randn(12, 31)
    check(logits, targets(12, classes=31))
    before = tally.plans
    for live in (1, 12, 5, 9):
        check(logits, torch.randint(31, (12,)).masked_fill(torch.arange(12) >= live, -100))
    assert tally.plans == before


@pytest.mark.cpu_only
@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("bad", [9, -1, 2**32])
def test_a_target_out_of_range_is_an_error(bad):
    with pytest.raises(pypto_ops.PyptoError, match="the target is not a class"):
        cross_entropy(randn(3, 9), torch.tensor([1, bad, 2]))


@pytest.mark.cpu_only
@pytest.mark.usefixtures("fresh_plans")
def test_without_traps_it_gives_nan_and_stays_inside_the_tensors(monkeypatch):
    monkeypatch.setattr(SimPolicy, "can_trap", False)
    logits, target = randn(4, 9).requires_grad_(), torch.tensor([-1, 3, 2**40, 9])
    with pypto_ops.target("sim"):
        losses = cross_entropy(logits, target, reduction="none")
        losses.sum().backward()
    assert losses.isnan().tolist() == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_on_triton():
    pytest.importorskip("triton")
    with pypto_ops.target("triton"):
        check(randn(5, 8300, dtype=torch.bfloat16), targets(5, classes=8300), -100, "mean", 0.1)
        loss = cross_entropy(logits := randn(2, 9).requires_grad_(), torch.tensor([1, 9]))
        assert loss.isnan() and torch.autograd.grad(loss, logits)[0][1].isnan().all()


@pytest.mark.cpu_only
def test_autocast_makes_no_fp32_copy():
    logits, target = randn(9, 70, dtype=torch.bfloat16).requires_grad_(), targets(9, classes=70)
    with torch.autocast("cpu"):
        losses = cross_entropy(logits, target, reduction="none")
    assert losses.dtype is torch.float32
    assert losses.grad_fn.saved_tensors[0].data_ptr() == logits.data_ptr()


def test_opcheck_of_a_mean():
    opcheck_with_private_ops(cross_entropy.default, randn(2, 5, 9), targets(2, 5, classes=9))


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
def test_the_npu_peer(op):
    def npu_loss(
        input, target, weight=None, reduction="mean", ignore_index=-100, label_smoothing=0
    ):
        assert (input.dim(), target.dim(), target.dtype) == (2, 1, torch.int64)
        assert 0 <= target.min() <= target.max() < input.size(1)
        loss = reference(input, target, ignore_index, reduction, label_smoothing)
        return loss.to(input.dtype).view(-1), input.log_softmax(-1), None, None

    check_npu_peers(op, npu_cross_entropy_loss=npu_loss)


def test_bad_input():
    logits, target = randn(3, 9), torch.tensor([1, 2, 3])
    with pytest.raises(pypto_ops.LaunchError, match=r"logits is \[3, 9\] and target is \[2\]"):
        cross_entropy(logits, target[:2])
    with pytest.raises(TypeError, match=r"target in int32 or int64, got torch.float32"):
        cross_entropy(logits, logits.softmax(-1))
    with pytest.raises(TypeError, match=r"logits in fp32.* got torch.float64"):
        cross_entropy(logits.double(), target)
    with pytest.raises(pypto_ops.LaunchError, match='or "none", got "max"'):
        cross_entropy(logits, target, reduction="max")
    with pytest.raises(pypto_ops.LaunchError, match=r"label_smoothing from 0 to 1, got 1.5"):
        cross_entropy(logits, target, label_smoothing=1.5)
