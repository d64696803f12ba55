"""A second call with the same shapes and strides reuses the first one's plan."""

import pytest
import torch
from op_checks import LAYOUTS
from support import randn
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_ops.ops import add as add_module

ops = torch.ops.pypto


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


def test_the_second_call_is_not_planned(monkeypatch):
    ops.add(randn(7, 11), randn(11))
    monkeypatch.delattr(add_module, "plan_elementwise")
    x, y = randn(7, 11), randn(11)
    assert torch.equal(ops.add(x, y), x + y)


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


def test_one_tensor_given_twice_is_planned_once(monkeypatch):
    x = randn(3, 17)
    ops.add(x, x)
    monkeypatch.delattr(add_module, "plan_elementwise")
    assert torch.equal(ops.add(x, x), x + x)


def test_modes_and_autograd_still_see_a_planned_call():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args)

    x, y, seen = randn(19), randn(19), []
    ops.add(x, y)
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


def test_a_change_of_thread_count():
    a, b = whole(300, 20), whole(20, 300)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3, 1):
            torch.set_num_threads(count)
            assert torch.equal(ops.matmul(a, b), a @ b)
    finally:
        torch.set_num_threads(threads)
