"""Decides where a graph's buffers lie, and when they are allocated and freed.

Allocating costs the host as much as a launch. So intermediates share one *arena*, and the other
buffers are allocated and freed a *stage* at a time. Each of the two may add only a slack to the
memory that the graph would need if every buffer lived just as long as it is used.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ALIGNMENT = 512  # as torch_npu's allocator has
_SLACK = 1 / 16
_MIN_SLACK = 4 << 20


class Buffer(NamedTuple):
    slot: int
    size: int  # in bytes
    first: int  # the first step that uses it
    last: int


class Arena(NamedTuple):
    size: int
    offsets: dict[int, int]  # by slot


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(intermediates: Sequence[Buffer], results: Sequence[Buffer]) -> Arena:
    """The largest intermediates are left out, if holding them throughout would cost too much."""
    least = _peak([*intermediates, *results])
    limit = max((x.size for x in intermediates), default=0)
    while True:
        arena = _pack(x for x in intermediates if x.size <= limit)
        others = [x for x in intermediates if x.size > limit]
        if arena.size + _peak([*others, *results]) <= least + _slack(least):
            return arena
        limit //= 2


def stage_starts(allocated: Sequence[Buffer], freed_inputs: Sequence[Buffer]) -> list[int]:
    """The first step of each stage. A stage frees nothing until it ends."""
    slack = _slack(_peak([*allocated, *freed_inputs]))
    dying: dict[int, int] = defaultdict(int)
    for buffer in (*allocated, *freed_inputs):
        dying[buffer.last] += buffer.size
    firsts = {buffer.first for buffer in allocated}
    starts, dead = [0], 0
    for step in range(max(firsts, default=0) + 1):
        if step in firsts and dead > slack:
            starts.append(step)
            dead = 0
        dead += dying[step]
    return starts


def _slack(peak: int) -> int:
    return max(_MIN_SLACK, int(peak * _SLACK))


def _peak(buffers: Sequence[Buffer]) -> int:
    changes = [(x.first, x.size) for x in buffers] + [(x.last + 1, -x.size) for x in buffers]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _pack(buffers: Iterable[Buffer]) -> Arena:
    """From the largest down, each buffer takes the lowest gap that lasts as long as it does."""
    # By step, the bytes of the buffers that are alive at it, and of those that start at it.
    alive: dict[int, list[tuple[int, int]]] = defaultdict(list)
    starting: dict[int, list[tuple[int, int]]] = defaultdict(list)
    size, offsets = 0, {}
    for buffer in sorted(buffers, key=lambda x: (-x.size, x.first)):
        steps, offset = range(buffer.first, buffer.last + 1), 0
        later = (x for step in steps[1:] for x in starting[step])
        for begin, end in sorted([*alive[buffer.first], *later]):
            if offset + buffer.size <= begin:
                break
            offset = max(offset, end)
        taken = offset, offset + buffer.size
        starting[buffer.first].append(taken)
        for step in steps:
            alive[step].append(taken)
        offsets[buffer.slot] = offset
        size = max(size, offset + buffer.size)
    return Arena(size, offsets)
