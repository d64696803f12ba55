"""When each op of a launch would run, by its estimated cost and what it waits for."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from pypto_ops.analysis.costs import CYCLES_PER_MICROSECOND, Costs
from pypto_ops.analysis.order import Order
from pypto_ops.analysis.registers import register_cycles
from pypto_ops.errors import Location
from pypto_ops.ir.enums import MEMORIES, CoreKind, MemorySpace, PipeType
from pypto_ops.ir.nodes import Kernel, Op
from pypto_ops.ir.tile_type import reserved_bytes
from pypto_ops.ir.trace import CORES_PER_BLOCK


class Span(NamedTuple):
    """Times are in microseconds from the start of the launch."""

    core: int
    op: Op
    start: float
    end: float


class Stall(NamedTuple):
    """`waiter` sat idle for `time`, on an average core, until `blocker` had finished."""

    time: float
    kind: CoreKind
    pipe: PipeType
    waiter: Location
    blocker_pipe: PipeType
    blocker: Location


@dataclass(frozen=True)
class Timeline:
    kernel: str
    block_dim: int
    microseconds: float
    spans: list[Span]
    core_names: dict[int, str]
    utilization: dict[tuple[CoreKind, PipeType], float]  # over the cores that are launched
    stalls: list[Stall]  # longest first
    buffer_bytes: dict[MemorySpace, int]

    @property
    def limiting_pipe(self) -> tuple[CoreKind, PipeType] | None:
        return max(self.utilization, key=self.utilization.__getitem__, default=None)


def estimate(order: Order) -> Timeline:
    trace, costs = order.trace, Costs(order.trace)
    starts, ends = [0.0] * len(trace.events), [0.0] * (len(trace.events) + 1)
    # For each event, the last op that it had to wait for, leaving out ops that take no time.
    causes = list(range(len(trace.events)))
    stalled: dict[tuple[int, int], float] = defaultdict(float)
    examples: dict[tuple[int, int], tuple[int, int]] = {}
    in_registers = {work.event: register_cycles(work) for work in trace.register_work}
    for index in order.sequence:
        cycles = in_registers.get(index) or costs.cycles(index)
        free = ends[order.previous[index]]
        latest = max(order.awaited[index], key=ends.__getitem__, default=-1)
        starts[index] = max(free, ends[latest])
        ends[index] = starts[index] + cycles / CYCLES_PER_MICROSECOND
        source = latest if ends[latest] > free else order.previous[index]
        if ends[index] == starts[index] and source >= 0:
            causes[index] = causes[source]
        if ends[latest] > free:
            key = (trace.events[index].site, trace.events[causes[latest]].site)
            stalled[key] += ends[latest] - free
            examples[key] = (index, causes[latest])

    offsets = _block_offsets(order, ends, costs.concurrent_blocks)
    spans = []
    for index in order.sequence:
        if ends[index] > starts[index]:
            core = trace.events[index].core
            offset = offsets[core // CORES_PER_BLOCK]
            spans.append(Span(core, trace.ops[index], offset + starts[index], offset + ends[index]))
    total = max((span.end for span in spans), default=0.0)

    cores = dict.fromkeys(CoreKind, costs.concurrent_blocks)
    cores[CoreKind.VECTOR] *= 2 if trace.legend.kernel.is_mixed else 1
    utilization: dict[tuple[CoreKind, PipeType], float] = defaultdict(float)
    for span in spans:
        kind = _kind(span.core)
        utilization[kind, span.op.pipe] += (span.end - span.start) / (total * cores[kind])
    stalls = []
    for key, (index, cause) in examples.items():
        kind, waiter, blocker = _kind(trace.events[index].core), trace.ops[index], trace.ops[cause]
        time = stalled[key] / cores[kind]
        stalls.append(
            Stall(time, kind, waiter.pipe, waiter.location, blocker.pipe, blocker.location)
        )

    return Timeline(
        kernel=trace.legend.kernel.name,
        block_dim=trace.block_dim,
        microseconds=total,
        spans=spans,
        core_names={core: trace.core_name(core) for core in sorted({span.core for span in spans})},
        utilization=dict(utilization),
        stalls=sorted(stalls, key=lambda stall: -stall.time),
        buffer_bytes=_buffer_bytes(trace.legend.kernel),
    )


def _kind(core: int) -> CoreKind:
    return CoreKind.VECTOR if core % CORES_PER_BLOCK else CoreKind.CUBE


def _block_offsets(order: Order, ends: list[float], concurrent: int) -> list[float]:
    """Blocks beyond the chip's cores start as earlier ones finish."""
    durations = [0.0] * order.trace.block_dim
    for event, end in zip(order.trace.events, ends, strict=False):
        block = event.core // CORES_PER_BLOCK
        durations[block] = max(durations[block], end)
    free_at = [0.0] * concurrent
    return [heapq.heapreplace(free_at, free_at[0] + duration) for duration in durations]


def _buffer_bytes(kernel: Kernel) -> dict[MemorySpace, int]:
    """The bytes that tiles cover, counting overlaps once."""
    groups = [group for program in kernel.programs for group in program.groups]
    used = {}
    for space in MEMORIES:
        extents = sorted(
            (address, address + reserved_bytes(group.type))
            for group in groups
            for address in group.addresses
            if group.type.target_memory is space
        )
        total = covered_to = 0
        for begin, end in extents:
            total += max(0, end - max(begin, covered_to))
            covered_to = max(covered_to, end)
        if total:
            used[space] = total
    return used
