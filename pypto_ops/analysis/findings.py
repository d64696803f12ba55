"""The wording that findings share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pypto_ops.ir.enums import MEMORIES
from pypto_ops.ir.trace import Access, Trace

_VERBS = ("reads", "writes", "atomically updates")


@dataclass(frozen=True)
class Finding:
    """One mistake. Its repeats in other iterations and on other cores have the same `sites`."""

    kind: str
    sites: tuple[int, ...]
    text: str

    def __str__(self) -> str:
        return self.text


def finding(
    trace: Trace, kind: str, headline: str, parts: Sequence[int | Access], fix: str
) -> Finding:
    """Makes a finding. `parts` are the events and accesses involved, the most relevant first."""
    events = [part.event if isinstance(part, Access) else part for part in parts]
    name, location = trace.legend.kernel.name, trace.ops[events[0]].location
    lines = [f"{location}: {kind} in {name}: {headline}"]
    lines += [describe(trace, part) for part in parts]
    sites = tuple(trace.events[event].site for event in events)
    return Finding(kind, sites, "\n".join([*lines, f"Fix: {fix}"]))


def describe(trace: Trace, part: int | Access, action: str = "") -> str:
    event = part.event if isinstance(part, Access) else part
    call = trace.ops[event]
    if isinstance(part, Access):
        extent = f"bytes {part.begin:#x} to {part.end:#x}"
        action = f"{_VERBS[part.use]} {operand_name(trace, part)}, {extent}"
    agent = f"{trace.core_name(trace.events[event].core)}, pipe {call.pipe.name}"
    lines = [
        f"  {call.location}: {agent}: {action or call.definition.name}",
        f"      {call.location.text.strip()}",
    ]
    caller = call.location.caller
    while caller is not None:
        lines.append(f"      called from {caller}")
        caller = caller.caller
    return "\n".join(lines)


def operand_name(trace: Trace, access: Access) -> str:
    if access.argument >= 0:
        return f"argument {trace.legend.pointers[access.argument].name}"
    return f"tile {tile_name(trace, access)} in {memory_name(trace, access)}"


def tile_name(trace: Trace, access: Access) -> str:
    group, slot = trace.legend.slots[access.tile]
    return f"{group.name}[{slot}]" if len(group.addresses) > 1 else group.name


def memory_name(trace: Trace, access: Access) -> str:
    if access.argument >= 0:
        return "global memory"
    return MEMORIES[trace.group_of(access).type.target_memory].name
