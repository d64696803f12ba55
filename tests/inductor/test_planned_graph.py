"""A graph runs as plans: one for each run of our ops."""

import dataclasses
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from inductor.harness import assert_same_results, profiled, with_gradients
from support import randn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.inductor import planned_graph
from pypto_ops.inductor.segments import as_plans
from pypto_ops.registry import calls
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.executor import Layout
from pypto_ops.runtime.graph_plan import CompiledGraph, GraphPlan
from pypto_ops.runtime.plan_cache import plans
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.tally import tally

ops = torch.ops.pypto


def planned(function, *args, is_backward=False, mode="fake"):
    """The function's graph as it is written, with no fusion."""
    run = as_plans(make_fx(lambda *x: function(*x), tracing_mode=mode)(*args), is_backward)
    return lambda *args: run(args[0] if isinstance(args[0], list) else list(args))


@pytest.fixture
def runs(monkeypatch):
    """The graph plans that have run."""
    seen, run = [], CompiledGraph.run
    monkeypatch.setattr(CompiledGraph, "run", lambda plan, x: seen.append(plan) or run(plan, x))
    return seen


@pytest.fixture
def allocations(monkeypatch):
    """The size of each tensor that a plan allocates, with the bytes of those that are then alive."""
    seen, alive, empty = [], weakref.WeakSet(), Layout.empty

    def note(layout, device):
        tensor = empty(layout, device)
        if not tensor.is_meta:
            alive.add(tensor.untyped_storage())
            seen.append((tensor.nbytes, sum(x.nbytes() for x in alive)))
        return tensor

    monkeypatch.setattr(Layout, "empty", note)
    return seen


def chain(x, y, length=8):
    for _ in range(length):
        x = ops.add(x.view(-1), y.view(-1)).view(y.shape)
    return x


def test_a_warm_graph_is_one_plan_with_two_allocations(runs, allocations, monkeypatch):
    x, y = randn(2, 64, 64)
    expected, run = chain(x, y), planned(chain, x, y)
    run(x, y)
    del allocations[:], runs[:]
    monkeypatch.delattr(calls, "run")
    before = tally.plans, tally.launches
    assert torch.equal(run(x, y), expected)
    assert (tally.plans, tally.launches, len(runs)) == (before[0], before[1] + 8, 1)
    assert [size for size, _ in allocations] == [2 * x.nbytes, x.nbytes]


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_results_have_the_graphs_strides_and_aliasing(target, runs):
    def function(x, y):
        first, second = ops.add(ops.add(x[1:], y[:-1]), y[1:]).split(3)
        total = ops.add(first, second)
        return total, total.t()[2:], second, ops.add(total.cumsum(0), first), x[2], total[:0]

    x, y = randn(2, 7, 9)
    with pypto_ops.target(target):
        run = planned(function, x, y)
        ours, theirs = run(x, y), function(x, y)
        run(y, x)
    assert len(runs) == 4
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)

    def memory(results):
        storages = [z.untyped_storage() for z in (x, *results)]
        places = zip(storages[1:], results, strict=True)
        return [(storages.index(s), s.nbytes(), z.storage_offset()) for s, z in places]

    assert memory(ours) == memory(theirs)


def test_an_aten_op_sees_the_writes_before_it_and_not_those_after(runs):
    def function(x, y):
        scratch = torch.empty_strided((4, 8), (1, 4))
        rows = x[:4]
        before = ops.add(rows, y)
        rows.copy_(before)
        scratch.copy_(rows)
        return ops.add(scratch, rows), before

    x, y = randn(6, 8), randn(4, 8)
    ours = planned(function, x, y)(changed := x.clone(), y)
    torch.testing.assert_close((ours, changed), (function(x, y), x))
    assert len(runs) == 2


def store(k, v, k_cache, v_cache, slots):
    ops.store_kv(ops.add(k, k), v, k_cache, v_cache, slots)
    return ops.add(k_cache, v_cache)


def test_an_input_that_turns_out_to_alias_a_written_one_is_copied_first(runs):
    k, v = randn(2, 4, 2, 16)
    caches, slots = randn(2, 1, 4, 2, 16), torch.tensor([1, 2, 3, 0])
    run = planned(store, k, v, *(x.clone() for x in caches), slots)
    for is_aliased in (False, True):
        ours, theirs = ([x.clone() for x in caches] for _ in range(2))
        result = run(k, ours[1][0] if is_aliased else v, *ours, slots)
        expected = store(k, theirs[1][0].clone() if is_aliased else v, *theirs, slots)
        torch.testing.assert_close((result, ours), (expected, theirs))
        assert len(runs) == 1 and ours[0]._version > 0


def test_a_view_of_a_written_tensor_is_copied_first_inside_a_plan(runs):
    def function(k, k_cache, v_cache, slots):
        return store(k, v_cache[0], k_cache, v_cache, slots)

    k, slots = randn(4, 2, 16), torch.tensor([1, 2, 3, 0])
    ours = [x.clone() for x in randn(2, 1, 4, 2, 16)]
    theirs = [x.clone() for x in ours]
    result = planned(function, k, *ours, slots)(k, *ours, slots)
    torch.testing.assert_close((result, ours), (function(k, *theirs, slots), theirs))
    assert len(runs) == 1


def test_each_call_checks_its_inputs():
    x, y = randn(8, 8), randn(8, 8)
    run = planned(chain, x, y)
    run(x, y)
    torch.testing.assert_close(run(torch._neg_view(x), y), chain(-x, y))
    torch.testing.assert_close(run(x, x), chain(x, x))
    run(x, y)
    run = planned(lambda x, y: ops.add(x, y), x, y)
    run(x, y)
    y.untyped_storage().resize_(16)
    with pytest.raises(pypto_ops.LaunchError, match="its storage has 16 bytes"):
        run(x, y)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_kernel_cannot_leave_its_part_of_the_arena(target):
    x, cpu = randn(1000), torch.device("cpu")
    with pypto_ops.target(target):
        plan = GraphPlan(target_named(target), cpu, [x])
        operands = plan.inputs * 2
        add = calls.plan_on(cpu, OPS["add"], operands, [])
        # The missing element lies in the padding of the arena.
        too_short = dataclasses.replace(add, allocations=[Layout((999,), (1,), x.dtype)])
        plan.call(too_short, operands)
        with pytest.raises(pypto_ops.PyptoError, match=r"bounds|outside"):
            plan.compile([], {0}).run([x])


def test_profilers_and_modes_see_each_op():
    class Count(TorchDispatchMode):
        adds = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.adds += op is ops.add.default
            return op(*args, **kwargs or {})

    x, y = randn(2, 8, 8)
    run = planned(chain, x, y)
    run(x, y)
    assert profiled(run, x, y)[1]["pypto::add"] == 8
    with Count() as count:
        run(x, y)
    with pypto_ops.profile() as profile:
        run(x, y)
    assert count.adds == len(profile.launches) == 8
    with FakeTensorMode() as mode:
        assert run(mode.from_tensor(x), mode.from_tensor(y)).shape == x.shape


def test_sizes_that_keep_growing_are_planned_only_when_they_come_back(runs, monkeypatch):
    def function(x, y):
        total = chain(x, y, 2)
        return total, total.size(0) * 2

    monkeypatch.setattr(planned_graph, "MAX_KEYS", 6)
    run = planned(function, randn(3, 8), randn(3, 8), mode="symbolic")
    for rows in (*range(2, 12), 10, 10):
        x, y = randn(2, rows, 8)
        torch.testing.assert_close(run(x, y), function(x, y))
    assert len(runs) == planned_graph.MAX_NEW_KEYS + 2
    assert [plan for plan, _ in plans._entries.values() if plan in runs] == [runs[-1]]


def test_a_large_intermediate_is_not_held_to_the_end(allocations):
    def function(x, y):
        small = ops.add(x, x)[:64].view(y.shape)
        return [small := ops.add(small, y) for _ in range(16)]

    x, y = randn(1024, 4096), randn(64, 4096)
    run = planned(function, x, y)
    function(x, y)
    run(x, y)
    assert x.nbytes < max(alive for _, alive in allocations) <= 1.25 * x.nbytes


def test_a_backward_graph_frees_its_inputs_on_the_way(monkeypatch):
    def function(*saved):
        return [ops.add(x, x) for x in saved]

    saved = [randn(2048, 1024) for _ in range(4)]
    run, alive, empty = planned(function, *saved, is_backward=True), [], Layout.empty
    storages = weakref.WeakSet(x.untyped_storage() for x in saved)
    monkeypatch.setattr(Layout, "empty", lambda *x: alive.append(len(storages)) or empty(*x))
    run(saved)
    assert alive[-4:] == [4, 3, 2, 1] and not storages


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_both_passes_are_planned_at_their_first_call(op_by_op, runs, dynamic):
    def function(x, w):
        return ((x @ w).tanh() @ w.t()).relu()

    args = randn(9, 16), randn(16, 24)
    compiled = with_gradients(torch.compile(function, backend="pypto", dynamic=dynamic))
    assert_same_results(compiled(*args), with_gradients(function), *args)
    first, before = runs.copy(), tally.plans
    compiled(*args)
    assert len(first) >= 2 and runs == first * 2 and tally.plans == before


def test_on_a_device_a_tensor_in_the_arena_is_a_plain_view(runs):
    x, y = randn(2, 8, 8)
    with pypto_ops.target("sim"):
        run = planned(chain, x, y)
        run(y, x)
        runs[0].is_host_memory = False
        assert torch.equal(run(x, y), chain(x, y)) and runs[1] is runs[0]


def test_threads_share_a_plan():
    def differs(seed):
        x, y = torch.full((2, 64, 64), float(seed)).unbind()
        return any(run(x, y).ne(9 * seed).any() for _ in range(50))

    run = planned(chain, *randn(2, 64, 64))
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(differs, range(4)))


def test_branches_and_sizes_that_depend_on_data(op_by_op, runs):
    def function(x, y):
        picked = (total := ops.add(x, y))[total[:, 0] > 0]
        doubled = ops.add(picked, picked)
        chosen = torch.cond(doubled.sum() > 0, lambda z: z.cumsum(0), lambda z: z.flip(0), (total,))
        return ops.add(chosen, y), doubled

    compiled = torch.compile(function, backend="pypto", fullgraph=True)
    for x, y in randn(3, 2, 9, 8):
        before = len(runs)
        torch.testing.assert_close(compiled(x, y), function(x, y))
        assert len(runs) > before
