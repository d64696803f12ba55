"""`pypto_ops.profile`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from pypto_ops.analysis import render
from pypto_ops.analysis.order import Order
from pypto_ops.analysis.timeline import Timeline, estimate
from pypto_ops.runtime import simulation
from pypto_ops.runtime.selection import target


class Profile:
    """Estimated times of the launches in a `with pypto_ops.profile()`. Print it for a table."""

    def __init__(self) -> None:
        self._timelines: list[Timeline] = []

    def __str__(self) -> str:
        return render.table(self._timelines)

    def export_chrome_trace(self, path: str | Path) -> None:
        """Writes every op of every core, for Perfetto or chrome://tracing."""
        Path(path).write_text(json.dumps(render.chrome_trace(self._timelines)))

    def export_svg(self, path: str | Path) -> None:
        """Draws the pipes of the first block, for each of the first 16 launches."""
        Path(path).write_text(render.svg(self._timelines), encoding="utf-8")

    def _observe(self, order: Order) -> None:
        self._timelines.append(estimate(order))


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Runs the launches inside the `with` on `sim`, and estimates their times on an Ascend 950."""
    result = Profile()
    simulation.observers.append(result._observe)
    try:
        with target("sim"):
            yield result
    finally:
        simulation.observers.remove(result._observe)
