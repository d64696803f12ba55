"""What `pypto_ops.explain` returns. The backend's passes fill it in."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pypto_ops.inductor.estimates import Call, Launch, launches_of

# Printing a report simulates its launches, unless their operands are larger than this in all.
_MAX_PRINTED_BYTES = 64 << 20


@dataclass(frozen=True)
class FusedKernel:
    """One generated kernel: the graph nodes that it replaces, its source and its TilingData."""

    nodes: list[str]
    source: str
    tiling: Any  # None if the result is empty, or its sizes are symbolic

    @property
    def formula(self) -> str:
        return self.source.partition("\n")[0].strip('"')


@dataclass
class Explanation:
    """Generated `kernels`, library `ops` as (op, nodes), and what was `skipped` as (node, why)."""

    kernels: list[FusedKernel] = field(default_factory=list)
    ops: list[tuple[str, list[str]]] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list, repr=False, compare=False)

    @property
    def launches(self) -> list[Launch]:
        """Those of our kernels, in the order in which they ran."""
        return launches_of(self.calls)

    @property
    def microseconds(self) -> float:
        """The launches' estimated time on an Ascend 950. What was left to ATen is not in it."""
        return sum(launch.microseconds for launch in self.launches)

    def _launch_lines(self) -> list[str]:
        launches = self.launches
        counts = Counter(launch.name for launch in launches)
        lines = [f"Launches: {len(launches)}", *(f"  {n} of {x}" for x, n in counts.items())]
        title = "Estimated time on an Ascend 950"
        if sum(call.nbytes for call in set(self.calls)) > _MAX_PRINTED_BYTES:
            return [*lines, f"{title}: read .microseconds, which takes a while at these sizes"]
        caveat = "for these launches alone, by a cost model and not measured on a device"
        return [*lines, f"{title}: {self.microseconds:.1f} us, {caveat}"]

    def __str__(self) -> str:
        sources = list(dict.fromkeys(kernel.source for kernel in self.kernels))
        lines = [f"Fused kernels: {len(self.kernels)}"]
        for kernel in self.kernels:
            lines.append(f"  {kernel.formula}  (source {sources.index(kernel.source)})")
            lines += [f"    replaces {', '.join(kernel.nodes)}", f"    {kernel.tiling}"]
        lines += [f"Library op: {op}, replaces {', '.join(nodes)}" for op, nodes in self.ops]
        lines += [f"Left: {node}, because {reason}" for node, reason in self.skipped]
        lines += self._launch_lines()
        lines += [f"\n# Source {i}\n{source}" for i, source in enumerate(sources)]
        return "\n".join(lines)
