"""What `pypto_ops.patch_report` returns."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


class Left(Exception):
    """Says why a module stays as it is."""


@dataclass
class PatchReport:
    """By module name: the ops that now run in `replaced`, and the reason in `left`.

    A module that does several things can be in both. The model itself has the name "".
    """

    replaced: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        ops = {name: ", ".join(names) for name, names in self.replaced.items()}
        return "\n".join(["Replaced:", *_lines(ops), "Left:", *_lines(self.left)])


def _lines(texts: dict[str, str]) -> list[str]:
    """Layers that are alike share a line."""
    counts = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in texts.items())
    return [
        f"  {name or '(the model)'}{f' ({count} of them)' * (count > 1)}: {text}"
        for (name, text), count in counts.items()
    ]
