"""Views, `cat`, copies and indexed rows are addressing, and cost no launch of their own."""

import pytest
import torch
from inductor.harness import assert_same_results, aten_launches, with_gradients
from support import randn
from torch.nn import functional as F

import pypto_ops
from pypto_ops.runtime.tally import tally

pytestmark = pytest.mark.usefixtures("op_by_op", "poisoned_allocations")
slow = pytest.mark.slow


def launches(function, *args, **options):
    """Checks results, strides and arguments against eager. Returns our launches, and ATen's ops."""
    compiled = torch.compile(function, backend="pypto", fullgraph=True, **options)

    def run(function, *args):
        args = [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in args]
        results = function(*args)
        return [] if results is None else results, args

    before = tally.launches
    ours = run(compiled, *args)
    count = tally.launches - before
    assert_same_results(ours, lambda *args: run(function, *args), *args)
    assert strides(ours) == strides(run(function, *args))
    aten_launches(compiled, *ours[1])  # ops that are called one by one make plans of their own
    return count, set(aten_launches(compiled, *ours[1]))


def strides(results):
    tensors = torch.utils._pytree.tree_leaves(results)
    return [[s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1] for x in tensors]


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def partial_rope(x, cos, sin):
    return torch.cat([rope(x[..., :16], cos[:, :16], sin[:, :16]), x[..., 16:]], -1)


def heads():
    """[B, H, S, D] as a projection leaves it, and two tables."""
    x = randn(2, 7, 3, 40, dtype=torch.bfloat16).transpose(1, 2)
    return x, *randn(2, 7, 40, dtype=torch.bfloat16)


ONE_LAUNCH = {
    "rope": rope,
    "rope of two": lambda x, c, s: (rope(x, c, s), rope(x[:, :1], c, s).contiguous()),
    "partial rope": partial_rope,
    "cat": lambda x, c, s: torch.cat([x * 2, x[:, :2], x[:, 1:].relu()], 1),
    "stack": lambda x, c, s: torch.stack([c + s, c], 1),
    "roll": lambda x, c, s: x.roll(3, -1) + c,
    "slices of a chain": lambda x, c, s: (y := x + c)[..., :20].sigmoid() * y[..., 20:],
    "transposed chain": lambda x, c, s: (x * c).transpose(0, 1) + s,
    "two layouts": lambda x, c, s: ((y := x + c), y.contiguous()),
    "contiguous": lambda x, c, s: x.contiguous(),
    "times one": lambda x, c, s: x * 1.0,
    "cast": lambda x, c, s: x.float(),
    "repeated heads": lambda x, c, s: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(name):
    with pypto_ops.target("sim"):
        assert launches(ONE_LAUNCH[name], *heads()) == (1, set())


@pytest.mark.parametrize("function", [rope, partial_rope])
def test_the_gradient_of_rope_is_one_launch(function):
    x, cos, sin = heads()
    compiled = with_gradients(lambda x: torch.compile(function, backend="pypto")(x, cos, sin))
    before = tally.launches
    ours = compiled(x)
    assert tally.launches - before == 2
    assert_same_results(ours, with_gradients(lambda x: function(x, cos.to(x), sin.to(x))), x)


def test_dynamic_sizes():
    assert launches(rope, *heads(), dynamic=True) == (1, set())


IDS = torch.tensor([[3, 0, 8], [1, 1, 2]])
GATHERS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "in a chain": lambda table, ids: table[ids].tanh() + F.embedding(ids, table),
    "an inner axis": lambda table, ids: table.view(3, 3, 40).index_select(1, ids[1]) * 2,
    "two indices": lambda table, ids: table.view(3, 3, 40)[ids[1:].t(), ids[1]],
    "indices apart": lambda table, ids: table.view(3, 1, 3, 40)[ids[1], :, ids[1]],
}


@pytest.mark.parametrize("name", GATHERS)
def test_rows_are_gathered_in_one_launch(name):
    assert launches(GATHERS[name], randn(9, 40), IDS) == (1, set())


@pytest.mark.parametrize(
    ("function", "index"),
    [(F.embedding, -1), (F.embedding, 9), (lambda i, x: x[i], -10), (lambda i, x: x[i], 2**32)],
)
def test_an_index_out_of_range_is_an_error(function, index):
    with pytest.raises(pypto_ops.PyptoError, match="trap"):
        torch.compile(function, backend="pypto")(torch.tensor([1, index]), randn(9, 40))


def append(cache, length, x, cos, sin):
    positions = torch.arange(x.size(2)) + length
    cache[0].index_copy_(2, positions, rope(x, cos, sin))
    cache[1].index_copy_(2, positions, x)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_a_static_cache_is_written_by_the_kernel_that_rotates(dynamic):
    cache = randn(2, 2, 3, 12, 40, dtype=torch.bfloat16)
    with pypto_ops.target("sim"):
        assert launches(append, cache, torch.tensor(5), *heads(), dynamic=dynamic) == (1, set())
        with pytest.raises(pypto_ops.PyptoError, match="trap"):
            torch.compile(append, backend="pypto")(cache, torch.tensor(6), *heads())


def put_rows(pool, slots, rows):
    pool[slots] = rows * 2


def put_reshaped(pool, slots, rows):
    pool.view(-1, 4, 10)[slots] = (rows + 1).view(-1, 4, 10)


def put_and_return(pool, slots, rows):
    pool[slots] = doubled = rows * 2
    return doubled


def put_slice(pool, slots, rows):
    pool[4:7, 10:] += rows[:, :30]


@pytest.mark.parametrize("function", [put_rows, put_reshaped, put_and_return, put_slice])
def test_a_write_touches_only_its_rows(function):
    with pypto_ops.target("sim"):
        assert launches(function, randn(9, 40), torch.tensor([5, -1, 0]), randn(3, 40)) == (
            1,
            set(),
        )


def test_an_optimizer_step_is_one_launch():
    def function(*tensors):
        for weight, moment, grad in zip(*[iter(tensors)] * 3, strict=True):
            moment.mul_(0.9).add_(grad, alpha=0.1)
            weight.sub_(moment * 0.01)

    tensors = [x.clone() for shape in [(70, 99), (5,), (3, 4, 5)] for x in randn(3, *shape)]
    with pypto_ops.target("sim"):
        assert launches(function, *tensors) == (1, set())


def swap(x, y):
    first, second = y + 1, x + 1
    x.copy_(first), y.copy_(second)


def shift(x, y):
    x[1:] = x[:-1] * 2


def rotate(x, y):
    x.copy_(torch.cat([x[:, 20:], x[:, :20] * y[:, :20]], 1))


def read_late(x, y):
    new = x + y
    product = x @ y.t()
    x.copy_(new)
    return product, new @ y.t()


def copy_then_write(x, y):
    both = torch.cat([x, y])
    x.add_(1)
    y.copy_(both[:300])
    return both


def permute_rows(x, y):
    order = torch.arange(299, -1, -1)
    x[order] = x * y
    y.copy_(y[order] + 1)


@pytest.mark.parametrize(
    "function", [swap, shift, rotate, read_late, copy_then_write, permute_rows]
)
def test_nothing_is_overwritten_before_it_is_read(function):
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        launches(function, randn(300, 40), randn(300, 40))


def test_a_result_in_another_layout_can_be_written_to():
    x, cos, sin = heads()
    result = torch.compile(rope, backend="pypto")(x.requires_grad_(), cos, sin)
    assert result._base is None
    result.mul_(2).sum().backward()
