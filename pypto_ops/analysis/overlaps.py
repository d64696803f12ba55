"""An op whose destination partly overlaps one of its sources.

The vector unit works through its tiles a register at a time, so such an op overwrites elements that
it may not have read yet. Work in place is safe: there the writes never run ahead of the reads.
"""

from __future__ import annotations

from collections.abc import Iterator

from pypto_ops.analysis.findings import Finding, finding, memory_name, tile_name
from pypto_ops.ir.nodes import VectorCall
from pypto_ops.ir.trace import READ, WRITE, Access, Trace

_REORDERING = ("transpose", "mrgsort", "mrgsort2")


def find_partial_overlaps(trace: Trace) -> Iterator[Finding]:
    reported: set[int] = set()
    for event, operands in enumerate(trace.operands):
        for write in operands:
            if write.use != WRITE or write.tile < 0:
                continue
            for read in operands:
                is_near = read.use == READ and read.begin < write.end and write.begin < read.end
                if is_near and (site := trace.events[event].site) not in reported:
                    if _overlaps_partly(trace, write, read):
                        reported.add(site)
                        yield _explain(trace, write, read)


def _overlaps_partly(trace: Trace, write: Access, read: Access) -> bool:
    call = trace.ops[write.event]
    if write.begin == read.begin and write.end <= read.end and not _reorders(trace, write):
        return False
    if isinstance(call, VectorCall):
        return False  # it orders its own loads and stores
    if write.owner != read.owner or memory_name(trace, write) != memory_name(trace, read):
        return False
    if call.definition.family == "partial" or call.definition.name == "fillpad":
        # The result covers more than a source does, and yet each element can stay in its place.
        if _origin(trace, write) == _origin(trace, read):
            return False
    others = _runs(read)
    return any(a < d and c < b for a, b in _runs(write) for c, d in others)


def _reorders(trace: Trace, write: Access) -> bool:
    """Whether the op moves elements, and so cannot work in place.

    `mrgsort2` merges into its scratch tile, and then copies that to its destination.
    """
    is_first = write is next(x for x in trace.operands[write.event] if x.use == WRITE)
    return is_first and trace.ops[write.event].definition.name in _REORDERING


def _origin(trace: Trace, access: Access) -> tuple[int, int]:
    """A tile's address and width."""
    group, slot = trace.legend.slots[access.tile]
    return group.addresses[slot], group.type.shape[1]


def _runs(access: Access) -> list[tuple[int, int]]:
    """The byte ranges of an access's rows, or fractal columns. Slices of a tile can interleave."""
    if access.panels:
        count, pitch = access.panels, access.panel_bytes
        length = access.end - access.begin - (count - 1) * pitch
    else:
        count, length = access.lines, access.length * access.element_bytes
        pitch = (access.end - access.begin - length) // max(count - 1, 1)
    return [(access.begin + i * pitch, access.begin + i * pitch + length) for i in range(count)]


def _explain(trace: Trace, write: Access, read: Access) -> Finding:
    destination, source = tile_name(trace, write), tile_name(trace, read)
    return finding(
        trace,
        "layout",
        f"the destination {destination} partly overlaps the source {source}",
        [write, read],
        "give the destination bytes of its own. An elementwise op can also work exactly in place",
    )
