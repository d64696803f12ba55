"""A second call with the same shapes and strides reuses the first one's plan."""

import contextlib
import dataclasses

import pytest
import torch
from op_checks import LAYOUTS, gradients, small_layer
from support import randn, threads
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import layer_sample
from pypto_ops.runtime.plan_cache import plans
from pypto_ops.runtime.tally import tally

pytestmark = pytest.mark.usefixtures("fresh_plans")
ops = torch.ops.pypto


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


@contextlib.contextmanager
def counts(**expected):
    """By how much each of the tally's fields must grow."""
    before = {name: getattr(tally, name) for name in expected}
    yield
    assert {name: getattr(tally, name) - start for name, start in before.items()} == expected


def test_a_call_is_planned_then_found_and_then_left_to_the_engine():
    for planned, native in [(1, 0), (0, 0), (0, 1), (0, 1)]:
        x, y = randn(7, 11), randn(11)
        with counts(plans=planned, native_calls=native, launches=1):
            assert torch.equal(ops.add(x, y), x + y)


def test_more_calls_of_one_shape_than_a_call_site_holds():
    x, y = whole(4, 9), whole(4, 9)
    with counts(plans=20):
        for alpha in [*range(2, 22)] * 4:
            assert torch.equal(ops.add(x, y, alpha), x + alpha * y)
    warm(ops.add, x, y, 2)
    with counts(native_calls=1):
        assert torch.equal(ops.add(x, y, 2), x + 2 * y)


def test_a_full_cache_evicts_the_plan_that_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(plans, "capacity", 3)
    first, second, third, fourth = (randn(size) for size in (3, 4, 5, 6))
    for x in (first, second, third):
        warm(ops.softmax, x)
    with counts(native_calls=1):
        ops.softmax(first)
    ops.softmax(fourth)
    with counts(plans=0, native_calls=2):
        ops.softmax(first), ops.softmax(third)
    with counts(plans=1, native_calls=0):
        ops.softmax(second)


@pytest.mark.parametrize("layout", [torch.clone, *LAYOUTS])
def test_each_call_reads_its_own_tensors(layout):
    results = []
    for _ in range(3):
        x, weight, bias = layout(whole(2, 6, 8)), layout(whole(8, 8)), whole(8)
        results.append((ops.add(x, bias), x + bias))
        results.append((ops.matmul(x, weight), x @ weight))
        results.append((ops.linear(x, weight, bias, "relu", x), (x @ weight.t() + bias).relu() + x))
    assert all(torch.equal(ours, eager) for ours, eager in results)


@pytest.mark.parametrize(("op", "reference"), [(ops.add, torch.add), (ops.matmul, torch.matmul)])
def test_aliases_in_one_call_are_not_assumed_in_the_next(op, reference):
    base, other = whole(3, 13, 13), whole(13, 13)
    first = base[0]
    for a, b in [(first, first), (first, base[0]), (first, base[1]), (base[2], other)] * 2:
        assert torch.equal(op(a, b), reference(a, b))


def test_one_tensor_given_twice_is_planned_once_and_left_to_the_engine():
    x = randn(3, 17)
    with counts(plans=1, native_calls=2):
        for _ in range(4):
            assert torch.equal(ops.add(x, x), x + x)
    for y in (randn(17), randn(17, 3).t(), randn(3, 17).half()):
        assert torch.equal(ops.add(x, y), x + y)


def test_modes_and_autograd_still_see_a_planned_call():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args)

    x, y, seen = randn(19), randn(19), []
    warm(ops.add, x, y)
    with Watch():
        ops.add(x, y)
    assert seen == [ops.add.default]
    assert torch.equal(ops.add(x, torch._neg_view(y)), x - y)
    assert ops.add(x, y.requires_grad_()).grad_fn is not None


def test_scalars_and_absent_operands_are_part_of_the_plan():
    x, weight, extra = whole(5, 5), whole(5, 5), whole(5, 5)
    for alpha in (1, 2, 2.5, 1):
        assert torch.equal(ops.add(x, extra, alpha), x + alpha * extra)
    product = x @ weight.t()
    for _ in range(2):
        assert torch.equal(ops.linear(x, weight, extra, "relu"), (product + extra).relu())
        assert torch.equal(ops.linear(x, weight, None, "relu", extra), product.relu() + extra)


def test_a_weight_updated_behind_autograds_back():
    x, weight = whole(20, 30), whole(40, 30)
    for _ in range(3):
        assert torch.equal(ops.linear(x, weight), x @ weight.t())
        weight.numpy()[:] += 1
        x.data.add_(1)


def test_each_thread_count_has_its_own_plan():
    a, b = whole(300, 20), whole(20, 300)
    for count, planned in [(1, 1), (3, 1), (1, 0)]:
        with threads(count), counts(plans=planned):
            for _ in range(3):
                assert torch.equal(ops.matmul(a, b), a @ b)


def warm(op, *args):
    """From then on, the engine finds the call's plan and plays its launches back."""
    for _ in range(3):
        op(*args)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_warm_call_is_left_to_the_engine(mode):
    with mode():
        warm(ops.add, randn(3, 23), randn(23), 2)
        x, y = whole(3, 23), whole(23)
        with counts(native_calls=1, launches=1):
            assert torch.equal(ops.add(x, y, 2), x + 2 * y)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_warm_call_is_still_traced(mode):
    with mode():
        x, y = whole(4, 31), whole(4, 31)
        warm(ops.add, x, y)
        assert torch.equal(make_fx(lambda a, b: ops.add(a, b))(x, y)(y, y), 2 * y)
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert isinstance(ops.add(x, y), FakeTensor)


def test_a_warm_call_is_not_taken_for_an_unlike_one():
    x, y = whole(6, 6), whole(6, 6)
    unlike = [(x, y, 2), (x, y.t(), 1), (x, y[0], 1), (x, y.half(), 1), (x, x, 1), (x, y, 1.5)]
    for a, b, alpha in unlike:
        warm(ops.add, x, y, 1)
        assert torch.equal(ops.add(a, b, alpha), a + alpha * b)


def test_a_warm_call_follows_the_grad_mode_and_the_target():
    x, weight = randn(3, 29), torch.nn.Parameter(randn(29))
    with torch.no_grad():
        warm(ops.rms_norm, x, weight)
        with pypto_ops.profile() as profile:
            ops.rms_norm(x, weight)
    assert "norm" in str(profile)
    assert ops.rms_norm(x, weight).grad_fn is not None


@pytest.mark.parametrize("op", public_ops())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_warm_call_needs_no_plan_and_gives_what_a_first_call_does(op, dtype):
    sample = layer_sample(op, small_layer(dtype, tokens=141))
    if dtype is torch.bfloat16:  # its backward kernels would each need a build
        sample = dataclasses.replace(sample, trained=0)
    first = sample.run()
    with counts(plans=0):
        for seed in (1, 2, 3):
            sample.run(seed=seed)
        assert all(map(torch.equal, sample.run(), first))


@pytest.mark.parametrize(
    ("op", "shapes"),
    [(ops.rms_norm, [(37, 75)]), (ops.add, [(2048, 8), (8,)])],
)
def test_a_backward_pass_with_scratch_is_planned_once(op, shapes):
    inputs, seeds = [randn(*shape) for shape in shapes], [randn(*shapes[0])]
    first = gradients(op, inputs, seeds)
    warm(gradients, op, [torch.randn_like(x) for x in inputs], seeds)
    with counts(plans=0):
        assert all(map(torch.equal, gradients(op, inputs, seeds), first))
