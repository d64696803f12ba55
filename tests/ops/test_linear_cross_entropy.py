import math

import pytest
import torch
from op_checks import check_gradients, gradients, transposed
from ops.test_cross_entropy import REDUCTIONS, assert_same, targets
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.ops import linear_cross_entropy as record
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.tally import tally

pytestmark = pytest.mark.usefixtures("each_device")
loss, reference = torch.ops.pypto.linear_cross_entropy, OPS["linear_cross_entropy"].eager
BF16 = torch.bfloat16


def operands(rows, width, classes, dtype=torch.float32):
    weight = (torch.randn(classes, width) * 2 / math.sqrt(width)).to(dtype)
    return randn(rows, width, dtype=dtype), weight, targets(rows, classes=classes)


def check(*args):
    check_op(loss, reference, *args)
    check_gradients(loss, reference, *args)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_three_slabs(dtype, reduction, smoothing):
    check(*operands(13, 22, 16500, dtype), -100, reduction, smoothing)


@pytest.mark.cpu_only
@pytest.mark.parametrize("target", ["sim", pytest.param("triton", marks=pytest.mark.slow)])
def test_slabs_on_other_targets(target):
    if target == "triton":
        pytest.importorskip("triton")
    with pypto_ops.target(target):
        check(*operands(5, 22, 16385), -100, "mean", 0.1)


@pytest.mark.usefixtures("fresh_plans")
def test_the_gradient_of_x_is_rounded_once_over_many_slabs(monkeypatch):
    monkeypatch.setattr(record, "_SLAB_LOGITS", 1)
    x, weight, target = operands(20, 24, 64 * 1024 + 1, BF16)
    check(x, weight + 1, target)  # so that every slab adds about as much


@pytest.mark.slow
def test_transposed_operands():
    x, weight, target = operands(13, 22, 16500)
    check(transposed(x), transposed(weight), target)


def test_one_row_with_no_axis():
    x, weight, target = operands(1, 22, 70)
    check(x[0], weight, target[0], -100, "none")


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("sizes", [(5, 22, 9), (0, 22, 9), (5, 22, 0), (5, 0, 9)], ids=str)
def test_no_live_row_and_empty_axes(sizes, reduction):
    rows, width, classes = sizes
    target = torch.full((rows,), -100 if width else 3)
    assert_same(loss, reference, randn(rows, width), randn(classes, width), target, -100, reduction)


@pytest.mark.parametrize("trained", [0, 1])
def test_only_a_needed_gradient_is_computed(trained):
    args = operands(13, 22, 70)
    expected = gradients(loss, args, [torch.ones(())])[trained]
    args[trained].requires_grad_()
    result, before = loss(*args, -100, "mean"), tally.launches
    result.backward()
    # One divides by the live rows. Then come the logits, their gradient, and one product.
    assert tally.launches == before + 4
    assert torch.equal(args[trained].grad, expected)


@pytest.mark.cpu_only
def test_fp32_weights_under_autocast():
    autocast, args = torch.autocast("cpu", BF16), (*operands(70, 22, 300), -100, "none")
    check_op(autocast(loss), autocast(reference), *args)
    check_gradients(autocast(loss), autocast(reference), *args)


@pytest.mark.cpu_only
@pytest.mark.parametrize("rows", [4096, 32768])
def test_the_scratch_is_a_small_share_of_the_logits(rows):
    with torch.device("meta"):
        x, weight = torch.empty(rows, 576, dtype=BF16), torch.empty(128000, 576, dtype=BF16)
        target, line = torch.empty(rows, dtype=torch.int64), torch.empty(rows)
    calls = {
        "forward": [x, weight, target, -100, 0.0],
        "backward": [line, x, weight, target, line, line, -100, 0.0, True, True],
    }
    for name, args in calls.items():
        plan = make_plan(OPS[f"_linear_cross_entropy_{name}"], args, target_named("cpu"))
        scratch = plan.compile(torch.device("cpu")).allocations[len(plan.outputs) :]
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in scratch)
        assert size < rows * 128000 * 4 / 8


@pytest.mark.cpu_only
def test_a_target_out_of_range_is_an_error():
    x, weight, _ = operands(2, 22, 9000)
    with pytest.raises(pypto_ops.PyptoError, match="the target is not a class"):
        loss(x, weight, torch.tensor([8999, 9000]))


@pytest.mark.cpu_only
def test_an_exported_program_takes_any_number_of_rows():
    class Head(torch.nn.Module):
        def forward(self, x, weight, target):
            return loss(x, weight, target, label_smoothing=0.1)

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Head(), operands(13, 22, 70), dynamic_shapes=(rows, {}, rows))
    args = operands(5, 22, 70)
    assert torch.equal(program.run_decompositions().module()(*args), Head()(*args))


def test_bad_input():
    x, weight, target = operands(3, 22, 9)
    with pytest.raises(pypto_ops.LaunchError, match=r"\[classes, K\], got \[3, 22\] and \[22, 9\]"):
        loss(x, weight.t(), target)
    with pytest.raises(pypto_ops.LaunchError, match=r"x is \[3, 22\] and target is \[1, 3\]"):
        loss(x, weight, target[None])
    with pytest.raises(TypeError, match=r"x is torch.float32, weight is torch.bfloat16"):
        loss(x, weight.bfloat16(), target)
