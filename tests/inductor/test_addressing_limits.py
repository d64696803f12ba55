"""Addressing on graphs that are unusual in their sizes, their axes or their length."""

import pytest
import torch
from inductor.harness import assert_same_results
from support import randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from pypto_ops.inductor.fusion.concatenations import spell_as_cat
from pypto_ops.inductor.fusion.views import MAX_PIECES, move_views_out
from pypto_ops.inductor.graph.effects import Effect, may_cross
from pypto_ops.runtime.tally import tally

pytestmark = pytest.mark.usefixtures("op_by_op", "poisoned_allocations")


def after(step, function, *args):
    module = make_fx(function, tracing_mode="fake")(*args)
    step(module.graph)
    module.recompile()
    return module


def reverse_axes(x, *_):
    return x.permute(4, 3, 2, 1, 0).contiguous()


def put_elements(x, values, *indices):
    x = x[0] * 2
    x[indices] = values
    return x


@pytest.mark.parametrize("function", [reverse_axes, put_elements])
def test_a_job_with_more_axes_than_a_kernel_is_split(function):
    indices = [torch.tensor([1, 0]).view(2, *[1] * i) for i in range(4)]
    args = randn(2, 2, 2, 2, 2), randn(2, 2, 2, 2), *indices
    assert torch.equal(torch.compile(function, backend="pypto")(*args), function(*args))


def test_a_cat_of_empty_tensors_still_promotes():
    def function(empty, x):
        return torch.cat([torch.cat([empty, empty]), x])

    args = randn(0, 8), randn(3, 8, dtype=torch.float16)
    assert after(spell_as_cat, function, *args)(*args).dtype == torch.float32


def test_a_pad_of_no_axis_is_a_copy():
    def function(x):
        return (both := torch.cat([x, x])), F.pad(both, ())

    first, second = after(spell_as_cat, function, x := randn(3, 8))(x)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.slow
def test_a_chain_may_be_longer_than_the_stack_is_deep():
    def function(x):
        for _ in range(1100):
            x = x + 1
        return x[:, :8] * 2

    assert_same_results(after(move_views_out, function, x := randn(4, 16))(x), function, x)


def test_a_cache_write_of_a_new_length_compiles_nothing():
    def append(cache, length, x):
        return cache.index_copy_(1, torch.arange(x.size(1)) + length, x * 2)

    compiled = torch.compile(append, backend="pypto", dynamic=True)
    for i, count in enumerate([3, 5, 9]):
        cache, *args = randn(2, 30, 8), torch.tensor(4), randn(2, count, 8)
        before = tally.launches
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert torch.equal(compiled(cache.clone(), *args), append(cache, *args))
        assert tally.launches - before == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_slice_may_start_where_a_tensor_says():
    def function(x, start):
        return torch.cat([(x * 2)[start.item() :], x])

    compiled, x = torch.compile(function, backend="pypto", fullgraph=True), randn(9, 8)
    for start in torch.tensor([0, 3]):
        assert torch.equal(compiled(x, start), function(x, start))


def test_a_gather_may_give_only_its_shape():
    def function(x, rows):
        return torch.zeros_like(x[rows])

    compiled = torch.compile(function, backend="pypto")
    assert torch.equal(compiled(randn(3, 8), torch.tensor([2, 0])), torch.zeros(2, 8))


@pytest.mark.slow
def test_adamw_with_an_empty_parameter():
    def trained(wrap):
        weights = [randn(*shape).requires_grad_() for shape in [(0, 3), (4, 8)]]
        step = wrap(torch.optim.AdamW(weights).step)
        for _ in range(2):
            for weight in weights:
                weight.grad = weight.detach().sin()
            step()
        return weights

    torch.manual_seed(0)
    ours = trained(torch.compile(backend="pypto"))
    torch.manual_seed(0)
    torch.testing.assert_close(ours, trained(lambda step: step))


@pytest.mark.parametrize("is_coalesced", [False, True])
def test_no_write_crosses_the_wait_for_a_collective_that_reads_it(is_coalesced):
    collectives = torch.ops._c10d_functional

    def function(x):
        if is_coalesced:
            (pending,) = collectives.all_gather_into_tensor_coalesced([x], 2, "group")
        else:
            pending = collectives.all_gather_into_tensor(x, 2, "group")
        return x.neg(), collectives.wait_tensor(pending)

    x, *_, neg, _, output = make_fx(function, tracing_mode="fake")(randn(4)).graph.nodes
    assert may_cross([Effect(x, writes=False)], neg, output)
    assert not may_cross([Effect(x, writes=True)], neg, output)


def test_a_sum_of_many_padded_rows_does_not_grow_with_their_square():
    def function(x):
        return sum(F.pad(x[i : i + 1], (0, 0, i, len(x) - 1 - i)) for i in range(len(x)))

    def steps(graph):
        spell_as_cat(graph)
        move_views_out(graph)

    module = after(steps, function, x := randn(24, 8))
    additions = module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    assert len(additions) <= MAX_PIECES * len(x)
    assert torch.equal(module(x), x)


def test_as_strided_counts_from_the_storage_after_a_view_that_no_plan_makes():
    def function(x):
        bits = torch.cat([x, x])[2:].view(torch.int32)
        return bits.view(torch.float32).as_strided((2, 8), (8, 1), 24) * 3

    assert torch.equal(torch.compile(function, backend="pypto")(x := randn(4, 8)), function(x))


@pytest.mark.slow
def test_hundreds_of_views_of_views():
    def function(x):
        for _ in range(400):
            x = x[1:]
        return x * 2

    assert torch.equal(torch.compile(function, backend="pypto")(x := randn(404, 8)), function(x))
