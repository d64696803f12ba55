"""Our kernels through PTO-ISA's a5 headers. The `chip` fixture compares each launch with sim."""

import catalog
import pytest
from catalog import edge_examples, graphs
from support import FLOATS, check_op
from targets.ascend.chip.target import assert_matches_sim, tolerance

import pypto_ops
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import Operand, few_samples

pytestmark = pytest.mark.slow

SELFTEST_CALLS = [x for op in public_ops() for x in few_samples(op)]


@pytest.mark.parametrize("sample", SELFTEST_CALLS, ids=str)
def test_library_ops_and_their_gradients(chip, poisoned_allocations, sample):
    results = sample.run()
    assert chip.launches
    with pypto_ops.target("sim"):
        expected = sample.run()
    limit = tolerance([*(x for x in sample.args if isinstance(x, Operand)), *expected])
    for position, (ours, sims) in enumerate(zip(results, expected, strict=True)):
        assert_matches_sim(ours, sims, limit, f"result {position}")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("graph", graphs.GRAPHS)
def test_generated_kernels(chip, poisoned_allocations, graph, dtype):
    check_op(graphs.compiled(graph), graph, *graphs.inputs(dtype))
    assert chip.launches


@pytest.mark.parametrize("check", catalog.CHECKS + edge_examples.CHECKS)
def test_every_op(chip, check):
    check()
    assert chip.launches
