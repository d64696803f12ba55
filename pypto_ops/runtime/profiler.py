"""`pypto_ops.profile`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from pypto_ops.analysis import render
from pypto_ops.analysis.costs import CHIPS, DEFAULT_CHIP, Chip
from pypto_ops.analysis.order import Order
from pypto_ops.analysis.timeline import Timeline, estimate
from pypto_ops.errors import LaunchError
from pypto_ops.runtime import simulation
from pypto_ops.runtime.selection import target

L2_STATES = ("cold", "warm")


class Profile:
    """Estimated times of the launches in a `with pypto_ops.profile()`. Print it for a table."""

    def __init__(self, chip: Chip, l2: str) -> None:
        self.launches: list[Timeline] = []
        self._chip, self._is_warm = chip, l2 == "warm"
        self._caveat = (
            f"Estimated by a cost model for an Ascend {chip.name} with a {l2} L2; "
            "not measured on a device."
        )

    @property
    def microseconds(self) -> float:
        """Of all the launches, one after another."""
        return sum(launch.microseconds for launch in self.launches)

    def __str__(self) -> str:
        return render.table(self.launches, self._caveat)

    def export_chrome_trace(self, path: str | Path) -> None:
        """Writes every op of every core, for Perfetto or chrome://tracing."""
        Path(path).write_text(json.dumps(render.chrome_trace(self.launches, self._caveat)))

    def export_svg(self, path: str | Path) -> None:
        """Draws the pipes of the first block, for each of the first 16 launches."""
        Path(path).write_text(render.svg(self.launches, self._caveat), encoding="utf-8")

    def _observe(self, order: Order) -> None:
        self.launches.append(estimate(order, self._chip, self._is_warm))


@contextlib.contextmanager
def profile(chip: str = DEFAULT_CHIP.name, l2: str = "cold") -> Iterator[Profile]:
    """Runs the launches inside the `with` on `sim`, and estimates their times on an Ascend 950.

    With `l2="warm"`, each launch finds in L2 what it would have left there if it had just run.
    """
    for name, value, choices in (("chip", chip, tuple(CHIPS)), ("l2", l2, L2_STATES)):
        if value not in choices:
            raise LaunchError(f"{name} can be {', '.join(choices)}; got {value!r}")
    result = Profile(CHIPS[chip], l2)
    simulation.observers.append(result._observe)
    simulation.chips.append(result._chip)
    try:
        with target("sim"):
            yield result
    finally:
        simulation.chips.pop()
        simulation.observers.remove(result._observe)
