"""Distinct, safe identifiers for a kernel's values."""

from __future__ import annotations

import re
from collections import Counter

from pypto_ops.ir.nodes import Array, Param, TileGroup, Var


def identifier(text: str) -> str:
    """Lower-case ASCII that starts with a letter, so it is neither reserved nor a macro."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    return "_".join(words if words and words[0][0].isalpha() else ["v", *words])


class Names:
    """Every name ends in a number, which keeps it apart from any language's keywords."""

    def __init__(self) -> None:
        self._names: dict[Var | Array | Param | TileGroup, str] = {}
        self._uses: Counter[str] = Counter()

    def __getitem__(self, value: Var | Array | Param | TileGroup) -> str:
        if value not in self._names:
            self._names[value] = self.fresh(value.name)
        return self._names[value]

    def fresh(self, hint: str) -> str:
        stem = identifier(hint)
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem]}"
