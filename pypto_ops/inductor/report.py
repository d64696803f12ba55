"""What `pypto_ops.explain` returns. The backend's passes fill it in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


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

    def __str__(self) -> str:
        sources = list(dict.fromkeys(kernel.source for kernel in self.kernels))
        lines = [f"Fused kernels: {len(self.kernels)}"]
        for kernel in self.kernels:
            lines.append(f"  {kernel.formula}  (source {sources.index(kernel.source)})")
            lines += [f"    replaces {', '.join(kernel.nodes)}", f"    {kernel.tiling}"]
        lines += [f"Library op: {op}, replaces {', '.join(nodes)}" for op, nodes in self.ops]
        lines += [f"Left: {node}, because {reason}" for node, reason in self.skipped]
        lines += [f"\n# Source {i}\n{source}" for i, source in enumerate(sources)]
        return "\n".join(lines)
