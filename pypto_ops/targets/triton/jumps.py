"""Replaces `break`, `continue` and early returns, which Triton lacks, with flags."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pypto_ops.ir import nodes as n
from pypto_ops.ir import scalars

Flags = dict[type[n.Stmt], n.Var]  # the flag that each kind of jump raises


@dataclass(eq=False)
class Until(n.Stmt):
    """Repeats until `flag`, which starts false, is true at the end of the body."""

    flag: n.Var
    body: n.Block


def without_jumps(block: n.Block) -> n.Block:
    return _rewrite(block, {})[0]


def _rewrite(block: n.Block, flags: Flags) -> tuple[n.Block, list[n.Var]]:
    """The new block, and those of `flags` that it may raise."""
    result: n.Block = []
    for position, statement in enumerate(block):
        lines, raised = _statement(statement, flags)
        result += lines
        if raised:
            rest, more = _rewrite(block[position + 1 :], flags)
            return result + _unless(raised, rest), list(dict.fromkeys(raised + more))
    return result, []


def _statement(statement: n.Stmt, flags: Flags) -> tuple[n.Block, list[n.Var]]:
    match statement:
        case n.Break() | n.Continue() | n.Leave():
            flag = flags[type(statement)]
            return [_set(statement, flag, True)], [flag]
        case n.If():
            (then, a), (otherwise, b) = (_rewrite(x, flags) for x in n.blocks_of(statement))
            return [replace(statement, then=then, otherwise=otherwise)], a + b
        case n.Scope():
            left = n.Var(scalars.BOOL, "has_returned")
            body, _ = _rewrite(statement.body, {n.Leave: left})
            return [_set(statement, left, False), *body], []
        case n.For() | n.Loop():
            return _loop(statement, flags)
    return [statement], []


def _loop(loop: n.For | n.Loop, flags: Flags) -> tuple[n.Block, list[n.Var]]:
    stopped, skipped = n.Var(scalars.BOOL, "has_stopped"), n.Var(scalars.BOOL, "has_skipped")
    body, raised = _rewrite(loop.body, flags | {n.Break: stopped, n.Continue: skipped})
    outer = [flag for flag in raised if flag not in (stopped, skipped)]
    if skipped in raised:
        body = [_set(loop, skipped, False), *body]
    body += [n.If(loop.location, flag, [_set(loop, stopped, True)], []) for flag in outer]
    if isinstance(loop, n.Loop):
        return [_set(loop, stopped, False), Until(loop.location, stopped, body)], outer
    if stopped in raised or outer:
        return [_set(loop, stopped, False), replace(loop, body=_unless([stopped], body))], outer
    return [replace(loop, body=body)], []


def _set(at: n.Stmt, flag: n.Var, value: bool) -> n.Assign:
    return n.Assign(at.location, flag, scalars.scalar(value))


def _unless(flags: list[n.Var], block: n.Block) -> n.Block:
    for flag in dict.fromkeys(flags if block else ()):
        block = [n.If(block[0].location, flag, [], block)]
    return block
