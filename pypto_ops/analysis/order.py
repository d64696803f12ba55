"""Happens-before: which events of a trace are sure to finish before which others start.

Each pipe of each core is an *agent*, which starts its work in order. Pipe S issues everything, so
nothing starts before the S work in front of it has finished. All other order comes from signals.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque

from pypto_ops.analysis.findings import Finding, describe
from pypto_ops.analysis.pairing import Pairing
from pypto_ops.ir.enums import PipeType
from pypto_ops.ir.trace import Trace

# Transfers on these pipes start in order, but may land in any.
_UNORDERED_PIPES = (PipeType.MTE2, PipeType.MTE3)
_PIPE_NUMBERS = {pipe: number for number, pipe in enumerate(PipeType)}

Clock = dict[int, int]  # agent -> its latest event that is known to have finished


class Order:
    def __init__(self, trace: Trace):
        self.trace = trace
        self.pairing = Pairing(trace)
        self.agents = [
            event.core * len(_PIPE_NUMBERS) + _PIPE_NUMBERS[call.pipe]
            for event, call in zip(trace.events, trace.ops, strict=True)
        ]
        # For each event: the previous event on its pipe, or -1, and the events that it waits for.
        self.previous: list[int] = []
        self.awaited: list[list[int]] = []
        self._link()
        # The events that are not deadlocked, in topological order.
        self.sequence = self._sort()

    def _link(self) -> None:
        latest: dict[int, dict[PipeType, int]] = defaultdict(dict)
        drained: dict[int, list[int]] = {}
        for index, (event, call) in enumerate(zip(self.trace.events, self.trace.ops, strict=True)):
            pipes = latest[event.core]
            previous = pipes.get(call.pipe, -1)
            own = [pipes[PipeType.S]] if pipes.get(PipeType.S, -1) > previous else []
            if call.definition.name in ("bar_all", "sync_all"):
                own = drained[index] = list(pipes.values())
            self.previous.append(previous)
            self.awaited.append(own + self.pairing.signals[index])
            pipes[call.pipe] = index
        # A core arrives at a sync_all when its pipes have drained, which is before it leaves.
        for index in drained:
            arrivals = [drained[other] for other in self.pairing.signals[index]]
            self.awaited[index] = [x for events in (drained[index], *arrivals) for x in events]

    def _sort(self) -> list[int]:
        """Sorts the events topologically, keeping to the recorded order where it can."""
        sequence: list[int] = []
        has_run = [False] * len(self.previous) + [True]  # index -1 stands for no event
        blocked_on: dict[int, list[int]] = defaultdict(list)
        pending = deque(range(len(self.previous)))
        while pending:
            index = pending.popleft()
            for needed in (self.previous[index], *self.awaited[index]):
                if not has_run[needed]:
                    blocked_on[needed].append(index)
                    break
            else:
                if index not in self.pairing.unanswered:
                    has_run[index] = True
                    sequence.append(index)
                    pending.extendleft(blocked_on.pop(index, ()))
        return sequence

    @functools.cached_property
    def _clocks(self) -> list[Clock]:
        """Each event's vector clock at its start. Events share a clock object until it changes."""
        agents, ops = self.agents, self.trace.ops
        clocks: list[Clock] = [{}] * (len(agents) + 1)
        for index in self.sequence:
            agent, clock = agents[index], clocks[self.previous[index]]
            for other in self.awaited[index]:
                if clock.get(agents[other], -1) >= other or agents[other] == agent:
                    continue
                clock = clock | {a: e for a, e in clocks[other].items() if e > clock.get(a, -1)}
                clock[agents[other]] = other
            if ops[index].definition.family == "barrier":
                clock = clock | {agent: index}
            clocks[index] = clock
        return clocks

    def precedes(self, first: int, second: int) -> bool:
        agent = self.agents[first]
        if agent == self.agents[second] and self.trace.ops[first].pipe not in _UNORDERED_PIPES:
            return first <= second
        return first == second or self._clocks[second].get(agent, -1) >= first

    def deadlock(self) -> Finding | None:
        trace, finished = self.trace, {-1, *self.sequence}
        if len(self.sequence) == len(trace.events):
            return None
        unanswered = self.pairing.unanswered
        stuck = [
            index
            for index in range(len(trace.events))
            if index not in finished
            and self.previous[index] in finished
            and (index in unanswered or not finished.issuperset(self.pairing.signals[index]))
        ]
        stuck.sort(key=lambda index: index not in unanswered)
        # Cores that wait at one line for one reason are listed together.
        groups: dict[int, list[int]] = defaultdict(list)
        for index in stuck:
            groups[trace.events[index].site].append(index)

        first = trace.ops[stuck[0]].location
        lines = [f"{first}: deadlock in {trace.legend.kernel.name}: these pipes wait for ever"]
        for index, *others in groups.values():
            lines += self._explain_wait(index, finished)
            if others:
                names = dict.fromkeys(trace.core_name(trace.events[i].core) for i in others)
                lines.append(f"      also waiting here: {', '.join(names)}")
        fix = unanswered[stuck[0]][2] if stuck[0] in unanswered else _CYCLE_FIX
        return Finding("deadlock", tuple(groups), "\n".join([*lines, f"Fix: {fix}"]))

    def _explain_wait(self, index: int, finished: set[int]) -> list[str]:
        trace = self.trace
        if index in self.pairing.unanswered:
            need, related, _ = self.pairing.unanswered[index]
            lines = [describe(trace, index, f"waits for {need}")]
            return lines if related is None else [*lines, describe(trace, related, "used it last")]
        signal = next(other for other in self.pairing.signals[index] if other not in finished)
        sender = f"{trace.core_name(trace.events[signal].core)} at {trace.ops[signal].location}"
        return [describe(trace, index, f"waits for {sender}, which is itself held up")]


_CYCLE_FIX = "these wait for one another: send the first signal before the loop, or before the wait"
