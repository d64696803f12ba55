"""Removes assignments that nothing reads, and the branches and tile groups left without a use."""

from __future__ import annotations

from collections import defaultdict

from pypto_ops.ir.nodes import (
    Assign,
    Block,
    Expr,
    If,
    Program,
    Slot,
    blocks_of,
    inputs_of,
    walk,
)


def remove_dead_code(program: Program) -> None:
    while _prune(program.body, live := _live_values(program.body)):
        pass
    used = {value.group for value in live if isinstance(value, Slot)}
    program.groups = [group for group in program.groups if group in used]


def _live_values(body: Block) -> set[Expr]:
    needs: dict[Expr, list[Expr]] = defaultdict(list)
    pending: list[Expr] = []
    for statement in walk(body):
        reads = needs[statement.target] if isinstance(statement, Assign) else pending
        reads.extend(inputs_of(statement))
    live = set()
    while pending:
        value = pending.pop()
        live.add(value)
        pending.extend(needs.pop(value, ()))
    return live


def _prune(block: Block, live: set[Expr]) -> bool:
    """Returns whether a branch was removed, which can leave its condition unused."""
    lost_branch = False
    kept = []
    for statement in block:
        for inner in blocks_of(statement):
            lost_branch |= _prune(inner, live)
        if isinstance(statement, If) and not statement.then and not statement.otherwise:
            lost_branch = True
        elif not isinstance(statement, Assign) or statement.target in live:
            kept.append(statement)
    block[:] = kept
    return lost_branch
