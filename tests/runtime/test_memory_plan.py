import itertools
import random

import pytest

from pypto_ops.runtime.memory_plan import Buffer, plan_arena


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_share_no_bytes(seed):
    choose = random.Random(seed).randrange
    starts = (choose(30) for _ in range(60))
    buffers = [Buffer(i, 512 * choose(1, 9), x, x + choose(8)) for i, x in enumerate(starts)]
    size, offsets = plan_arena(buffers, [])
    assert size == max(offsets[x.slot] + x.size for x in buffers)
    for a, b in itertools.permutations(buffers, 2):
        if a.first <= b.first <= a.last:
            assert not -a.size < offsets[a.slot] - offsets[b.slot] < b.size


def test_a_small_buffer_leaves_no_hole_below_a_large_one():
    buffers = [Buffer(0, 512, 0, 0), Buffer(1, 512, 0, 1), Buffer(2, 2048, 1, 1)]
    assert plan_arena(buffers, []).size == 2560
