"""An index of `x[i, j]` that leaves its own axis, and so reaches another row's element."""

from __future__ import annotations

from collections.abc import Iterator

from pypto_ops.analysis.findings import Finding, finding
from pypto_ops.ir.nodes import LIST
from pypto_ops.ir.trace import STRAY_INDEX, Trace


def find_stray_indices(trace: Trace) -> Iterator[Finding]:
    for event, kind, _, size, axis, index in trace.hazards:
        if kind == STRAY_INDEX and axis != LIST:
            yield finding(
                trace,
                "out-of-bounds",
                f"index {index} is outside axis {axis}, whose size is {size}",
                trace.operands[event] or [event],
                "keep each index within its axis. pl.getval and pl.setval take a linear offset",
            )
