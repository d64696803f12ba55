"""Rewrites the tables of ops in ops.md from the ops' records: `python docs/write_ops.py`."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import pypto_ops  # noqa: F401 - registers the ops
from pypto_ops.registry.op import OPS, Op, public_ops

PAGE = Path(__file__).with_name("ops.md")
# Each table's heading, and an op's cells in it.
TABLES: dict[str, Callable[[Op], list[str]]] = {
    "| Op | Computes | Gradients |": lambda op: [
        f"`{signature(op)}`",
        op.summary,
        "yes" if any(op.trained) else "no",
    ],
    "| Op | Rules |": lambda op: [f"`{op.name}`", op.operands],
    "| Op | Can be sharded along |": lambda op: [f"`{op.name}`", op.sharded_along],
}


def signature(op: Op) -> str:
    """The schema as Python would write it, without the types."""
    arguments = op.schema[len(op.name) + 1 : op.schema.rindex(") ->")].split(", ")
    return f"{op.name}({', '.join(x.split(' ')[-1] for x in arguments)})"


def table(heading: str) -> str:
    rows = [TABLES[heading](OPS[name]) for name in public_ops()]
    if missing := [row[0] for row in rows if not all(row)]:
        raise LookupError(f"the record of {missing[0]} has no text for {heading}")
    lines = [heading, "|---" * len(rows[0]) + "|", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def page() -> str:
    text = PAGE.read_text()
    for heading in TABLES:
        before, after = re.split(rf"{re.escape(heading)}\n(?:\|.*\n)*", text)
        text = before + table(heading) + after
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
