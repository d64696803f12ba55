"""Inputs may overlap otherwise than they did when the graph was traced."""

import pytest
import torch
from inductor.harness import profiled

pytestmark = pytest.mark.usefixtures("op_by_op")

library = torch.library.Library("overlaps_test", "DEF")
library.define("double(Tensor(a!) x) -> ()")
library.impl("double", lambda x: [x.mul_(2), None][1], "CompositeExplicitAutograd")

WRITES = {
    "a method": lambda x: x.add_(1),
    "data": lambda x: x.data.add_(1),
    "a custom op": lambda x: torch.ops.overlaps_test.double(x),
}


@pytest.mark.parametrize("starts", [[(0, 4), (0, 2), (4, 0)], [(0, 1), (2, 3), (0, 2), (0, 5)]])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_input_that_overlaps_it(write, starts):
    def function(x, y):
        WRITES[write](x)
        return y.flip(0)

    compiled = torch.compile(function, backend="pypto", fullgraph=True)
    for first, second in starts:
        pools = torch.arange(8.0), torch.arange(8.0)
        ours, eager = (
            f(pool[first : first + 3], pool[second : second + 3])
            for f, pool in zip((compiled, function), pools, strict=True)
        )
        assert torch.equal(ours, eager) and torch.equal(*pools)


def test_other_parts_of_one_pool_still_run_compiled():
    def function(x, y, z):
        x.copy_((y * z).relu() + 1)

    compiled = torch.compile(function, backend="pypto", fullgraph=True)
    compiled(*(torch.ones(8) for _ in range(3)))
    pool = torch.ones(3, 8)
    _, calls = profiled(compiled, pool[0], pool[1], pool[1])
    assert not calls["aten::relu"] and pool[0].tolist() == [2] * 8
