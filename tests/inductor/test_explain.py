"""What `explain` says of launches, their times, and the nodes that are left."""

import pytest
import torch
from support import randn

import pypto_ops
from pypto_ops.inductor import passes, report
from pypto_ops.runtime import simulation

pytestmark = pytest.mark.usefixtures("op_by_op")


def layers(x, w, total):
    for _ in range(3):
        x = (x @ w).relu()
    total.add_(1)
    return x


@pytest.fixture
def simulated(monkeypatch):
    seen = []
    monkeypatch.setattr(simulation, "observers", [seen.append])
    return seen


def test_the_estimate_is_the_profiles_and_runs_nothing_of_the_users_again(simulated):
    args = randn(40, 32), randn(32, 32), torch.zeros(8)
    explanation = pypto_ops.explain(layers, *args)
    launches = explanation.launches
    assert not simulated
    microseconds = explanation.microseconds
    assert len(simulated) == len(launches) - 2 and args[2].tolist() == [1] * 8
    with pypto_ops.profile() as profile:
        torch.compile(layers, backend="pypto")(*args)
    ours, theirs = (
        [(x.name, x.block_dim, x.microseconds) for x in each]
        for each in (launches, profile.launches)
    )
    assert ours == theirs and microseconds == profile.microseconds
    assert f"Launches: {len(launches)}\n" in str(explanation)
    assert f"Estimated time on an Ascend 950: {microseconds:.1f} us" in str(explanation)


def test_printing_a_large_report_simulates_nothing(simulated, monkeypatch):
    monkeypatch.setattr(report, "_MAX_PRINTED_BYTES", 1000)
    text = str(pypto_ops.explain(layers, randn(40, 32), randn(32, 32), torch.zeros(8)))
    assert "read .microseconds" in text and not simulated


def test_the_estimate_sees_the_indices_that_the_call_had():
    def estimate(slots):
        rows, caches = randn(2, 64, 2, 16), [randn(1, 64, 2, 16) for _ in "kv"]
        explanation = pypto_ops.explain(torch.ops.pypto.store_kv, *rows, *caches, slots)
        slots.zero_()
        return explanation.microseconds

    assert estimate(torch.full((64,), -1)) < estimate(torch.arange(64))


def test_each_node_that_is_left_has_a_reason_and_no_other(monkeypatch):
    def function(x, w):
        return (x @ w).relu().cumsum(0).t().sort().values[1:]

    def optimize(module, explanation, optimize=passes.optimize):
        explanation.skipped += [("relu", "a first pass said so"), ("sort", "a pass said so")]
        optimize(module, explanation)

    monkeypatch.setattr(passes, "optimize", optimize)
    assert pypto_ops.explain(function, randn(40, 32), randn(32, 32)).skipped == [
        ("cumsum", "no kernel stands for this call of aten.cumsum.default"),
        ("sort", "a pass said so"),
    ]
