"""When each event of a launch would start and end, by its cost and by what it waits for."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque

from pypto_ops.analysis import costs
from pypto_ops.analysis.caches import GlobalMemory
from pypto_ops.analysis.order import Order
from pypto_ops.ir.enums import PipeType
from pypto_ops.ir.trace import CORES_PER_BLOCK, kind_of_core

_BLOCK_ENDS = -1  # in the queue, in place of a transfer


class Schedule:
    """Times are in cycles, and are listed by event. The last item, at index -1, is for no event.

    An event keeps its pipe busy from `starts` to `frees`. Others see its result at `ends`, which
    for a transfer is later.
    """

    def __init__(self, order: Order, chip: costs.Chip, is_warm: bool):
        self._order, trace = order, order.trace
        self._work = {work.event: work for work in trace.register_work}
        in_memory = [x for x in trace.accesses if x.argument >= 0]
        self._windows = {
            x.event: x for x in in_memory if trace.ops[x.event].definition.family == "transfer"
        }
        self.memory = GlobalMemory(in_memory, chip, is_warm)
        self.concurrent_blocks = min(
            trace.block_dim, chip.cores(trace.legend.kernel.programs[0].core)
        )
        self.starts, self.frees, self.ends = ([0.0] * (len(trace.events) + 1) for _ in range(3))
        self._run()

    def _run(self) -> None:
        """Transfers compete for HBM, so they run in order of time. The rest run when they can."""
        order, events = self._order, self._order.trace.events
        followers: dict[int, list[int]] = defaultdict(list)
        unmet = [0] * len(events)
        first_events: dict[int, list[int]] = defaultdict(list)
        for index in order.sequence:
            needs = {order.previous[index], *order.awaited[index]} - {-1}
            for need in needs:
                followers[need].append(index)
            unmet[index] = len(needs)
            if not needs:
                first_events[events[index].core // CORES_PER_BLOCK].append(index)
        left = Counter(events[index].core // CORES_PER_BLOCK for index in order.sequence)
        block_ends: dict[int, float] = defaultdict(float)
        waiting_blocks = deque(first_events.values())
        ready: list[int] = []
        queue = [(0.0, _BLOCK_ENDS)] * self.concurrent_blocks

        def finish(index: int) -> None:
            self._finish(index)
            for follower in followers.pop(index, ()):
                unmet[follower] -= 1
                if not unmet[follower]:
                    ready.append(follower)
            block = events[index].core // CORES_PER_BLOCK
            left[block] -= 1
            block_ends[block] = max(block_ends[block], self.ends[index])
            if not left[block]:
                heapq.heappush(queue, (block_ends[block], _BLOCK_ENDS))

        now = 0.0
        while queue or waiting_blocks:
            # The queue runs dry if more blocks wait for one another than the chip has cores.
            # That is a finding. The estimate is then for a chip that has enough.
            self.concurrent_blocks += not queue
            now, index = heapq.heappop(queue) if queue else (now, _BLOCK_ENDS)
            if index != _BLOCK_ENDS:
                finish(index)
            elif waiting_blocks:
                ready += waiting_blocks.popleft()
                for first in ready:
                    self.starts[first] = now
            while ready:
                index = ready.pop()
                self._start(index)
                if index in self._windows:
                    heapq.heappush(queue, (self.starts[index], index))
                else:
                    finish(index)

    def _start(self, index: int) -> None:
        order = self._order
        start = max(self.starts[index], self.frees[order.previous[index]])
        trailed = order.pairing.unit_signals.get(index, ())
        for other in order.awaited[index]:
            start = max(start, self.starts[other] if other in trailed else self.ends[other])
        self.starts[index] = start

    def _finish(self, index: int) -> None:
        order, trace = self._order, self._order.trace
        call, start, before = trace.ops[index], self.starts[index], self.ends[order.previous[index]]
        if index in self._work:
            free = start + costs.function_cycles(self._work[index])
        else:
            kind = kind_of_core(trace.events[index].core)
            free = start + costs.op_cycles(call, trace.operands[index], kind)
        # A unit flag hands over one fractal at a time, so an op follows close behind the other.
        for other in order.pairing.unit_signals.get(index, ()):
            free = max(free, self.frees[other] + costs.MOVE_START)
        end = free
        if index in self._windows:
            free, end = self.memory.transfer(self._windows[index], start, free)
        if call.definition.family == "barrier" and call.pipe is not PipeType.S:
            free = self.starts[index] = max(free, before)
        self.frees[index], self.ends[index] = free, max(end, before)
