"""Finds reads of on-chip bytes that were written with another layout, or through another tile.

Kernels often overlap tiles on purpose, so each rule here matches only a pattern that has no good
use.
"""

from __future__ import annotations

from collections.abc import Iterator

from pypto_ops.analysis.findings import Finding, finding, tile_name
from pypto_ops.ir.enums import MemorySpace
from pypto_ops.ir.nodes import VectorCall
from pypto_ops.ir.tile_type import pitch_mode, reserved_bytes
from pypto_ops.ir.trace import READ, WRITE, Access, Trace


def find_layout_mistakes(trace: Trace) -> Iterator[Finding]:
    accesses = trace.accesses
    was_read: set[int] = set()
    # Maps each write to the writes that it clobbered, which are keyed by their tile.
    clobbered: dict[int, dict[int, Access]] = {}
    latest_write: dict[tuple[int, int], Access] = {}
    position = 0
    for earlier, later, address, _ in trace.conflicts:
        first, second = accesses[earlier], accesses[later]
        if first.tile < 0 or first.use != WRITE:
            continue
        for access in accesses[position:later]:
            if access.use == WRITE:
                latest_write[access.owner, access.tile] = access
        position = later

        if second.use != WRITE:
            was_read.add(earlier)
            if address == second.begin and (mistake := _mismatch(trace, first, second)):
                yield mistake
            own = clobbered.get(earlier, {}).get(second.tile)
            if own is not None and latest_write[own.owner, own.tile] is own:
                yield _overlap(trace, own, first, second)
        elif first.tile != second.tile:
            if _clobbers(trace, second, first, earlier in was_read):
                clobbered.setdefault(later, {})[first.tile] = first
        elif earlier not in was_read and _discards_sums(trace, second, first):
            yield finding(
                trace,
                "layout",
                f"matmul overwrites sums in {tile_name(trace, first)} that nothing has read",
                [second, first],
                "use matmul, and any bias, for the first block of K only, and matmul_acc after it",
            )


def _mismatch(trace: Trace, write: Access, read: Access) -> Finding | None:
    if write.element_bytes != read.element_bytes or max(write.panels, read.panels) < 2:
        return None
    if any(isinstance(trace.ops[x.event], VectorCall) for x in (write, read)):
        return None  # registers have no layout
    if write.panels and read.panels:
        if write.panel_bytes == read.panel_bytes or read.panels < 2:
            return None
        return _wrong_pitch(trace, write, read)
    written, expected = trace.group_of(write).type, trace.group_of(read).type
    if write.begin != read.begin or written.shape != expected.shape or 1 in written.shape:
        return None
    return finding(
        trace,
        "layout",
        f"bytes written as {written.layout.name} are read as {expected.layout.name}",
        [read, write],
        "an alias converts nothing: pl.move the data to a tile of the other layout",
    )


def _wrong_pitch(trace: Trace, write: Access, read: Access) -> Finding:
    tile = trace.group_of(read).type
    line_bytes = 64 if tile.target_memory is MemorySpace.Acc else 32
    written_at, read_at = (access.panel_bytes // line_bytes for access in (write, read))
    by_matmul = [trace.ops[x.event].definition.family == "product" for x in (write, read)]
    declared = write if by_matmul[1] and not by_matmul[0] else read
    name = tile_name(trace, declared)
    if any(by_matmul) and not trace.group_of(declared).type.compact:
        fix = f"matmul always uses the compact pitch, so declare {name} with compact=1"
    elif pitch_mode(trace.group_of(declared).type):
        fix = (
            f"with compact, {name} takes its pitch from its valid shape: keep that shape the same "
            "from the write to the read, or remove compact"
        )
    else:
        fix = f"declare {name} with the rows and the compact of {tile_name(trace, write)}"
    headline = f"fractals written at a pitch of {written_at} are read at a pitch of {read_at}"
    return finding(trace, "layout", headline, [read, write], fix)


def _clobbers(trace: Trace, write: Access, victim: Access, victim_was_read: bool) -> bool:
    """Whether a write through another tile would be a mistake, if `victim`'s tile is read next."""
    if not any(x.use == READ for x in trace.operands[victim.event]):
        return False  # a fill is meant to be overwritten
    if any(
        x.use == READ and x.tile in (write.tile, victim.tile) for x in trace.operands[write.event]
    ):
        return False  # an update in place, through an alias
    if _are_one_tile(trace, write, victim):
        return False
    (begin, end), (victim_begin, victim_end) = _extent(trace, write), _extent(trace, victim)
    cores = {trace.events[access.event].core for access in (write, victim)}
    if len(cores) == 2 and (begin, end) == (victim_begin, victim_end):
        return False  # the cube and a vector core each declare the same tile
    if begin <= victim_begin and victim_end <= end:
        return not victim_was_read
    # A write to a tile that lies wholly inside another is a deliberate partial update.
    return begin < victim_begin or victim_end < end


def _are_one_tile(trace: Trace, first: Access, second: Access) -> bool:
    """Whether both name one tile. Tiles that overlap by accident have different mutex ids."""
    (a, i), (b, j) = (trace.legend.slots[access.tile] for access in (first, second))
    if a.type != b.type or a.addresses[i] != b.addresses[j]:
        return False
    return bool(a.mutex_ids[i]) and a.mutex_ids[i] == b.mutex_ids[j]


def _extent(trace: Trace, access: Access) -> tuple[int, int]:
    group, slot = trace.legend.slots[access.tile]
    return group.addresses[slot], group.addresses[slot] + reserved_bytes(group.type)


def _overlap(trace: Trace, own: Access, other: Access, read: Access) -> Finding:
    names = [tile_name(trace, access) for access in (own, other)]
    ranges = ["{:#x} to {:#x}".format(*_extent(trace, access)) for access in (own, other)]
    return finding(
        trace,
        "layout",
        f"data in {names[0]} is overwritten through {names[1]} before it is read",
        [other, own, read],
        f"{names[0]} takes {ranges[0]} and {names[1]} takes {ranges[1]}: move one of them",
    )


def _discards_sums(trace: Trace, write: Access, earlier: Access) -> bool:
    is_product = trace.ops[earlier.event].definition.family == "product"
    return is_product and trace.ops[write.event].definition.name == "matmul"
