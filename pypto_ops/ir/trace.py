"""The record of one simulated launch. The rows mirror `csrc/host/trace/trace.h`."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pypto_ops.errors import LaunchError, TrapError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel, Op, Param, Stmt, TileGroup
from pypto_ops.ir.rows import Array, Rows

CORES_PER_BLOCK = 3  # a core's number is 3 * block, plus 0 for the cube or 1 and 2 for the vectors
READ, WRITE, ATOMIC = range(3)
UNORDERED_LOAD, STRAY_LOAD, STRAY_STORE, OVERRUN, UNSIGNED_SCALE, STRAY_INDEX = range(6)
ABNORMAL_SCALE, PARTIAL_BLOCK, REPEATED_INDEX = range(6, 9)
SIGNED_SCALE, ZERO_PITCH, PART_OF_NZ_HEIGHT, ROWS_AS_FRACTALS = range(9, 13)
OTHER_EXTENT = 13
_ROWS_IN_CACHE = 4096


def kind_of_core(core: int) -> CoreKind:
    return CoreKind.VECTOR if core % CORES_PER_BLOCK else CoreKind.CUBE


class Leeway(enum.IntEnum):
    """How far an access may stray, with a finding, before the launch stops."""

    none = 0
    allocation = 1  # out of its axis or tile, but not out of its allocation or buffer
    pool = 2  # and a read may leave its allocation too, and gets garbage there


class Garbage(NamedTuple):
    """The fill pattern for on-chip bytes that a run has not written."""

    pattern: bytes  # repeated through each buffer
    fills_stale: bool  # it also replaces what a smaller load leaves of an earlier one
    is_rerun: bool
    # An event, a tile and a pattern. Reads before that one get that pattern instead.
    delay: tuple[int, int, bytes] | None = None


class Event(NamedTuple):
    """One op as one core ran it. `value` is the id of a flag, a mutex or a SIMT thread."""

    site: int
    core: int
    mutexes: int  # one bit per id
    value: int
    late: int  # how many ops of pipe S were issued after it, and yet are recorded before it


class Access(NamedTuple):
    """The bytes of one operand. `tile` is -1 in global memory, and `argument` is -1 on the chip."""

    event: int
    use: int
    tile: int
    owner: int  # the core whose memory holds the tile
    argument: int
    begin: int
    end: int
    lines: int
    length: int
    element_bytes: int
    panels: int  # fractal columns; zero in ND and DN
    panel_bytes: int
    unwritten: int  # bytes that nothing in this launch had written
    stale: int  # bytes left by a larger load or by rounding a line up, or past the tile's end
    digest: int  # of the values that a store left

    @property
    def size(self) -> int:
        return self.lines * self.length * self.element_bytes

    @property
    def runs(self) -> tuple[int, int, int]:
        """The count of its lines or fractal columns, the bytes in each, and their pitch."""
        count = self.panels or self.lines
        size = self.size // count
        return count, size, max(self.end - self.begin - size, 0) // max(count - 1, 1)


class Conflict(NamedTuple):
    """Two accesses to the same bytes, at least one a write, with no other write between them."""

    earlier: int
    later: int
    address: int
    keeps_value: int  # `later` stored what an earlier store of this launch had put there


class Hazard(NamedTuple):
    """The first suspect access or operand of an op, or of an instruction of a vector function."""

    event: int
    kind: int
    site: int
    other: int  # the site of the store that an unordered load follows, or an axis's size
    tile: int  # or a stray index's axis
    address: int  # or a scale's column, or the stray index


class RegisterWork(NamedTuple):
    """How many instructions of each kind one call of a vector function ran."""

    event: int
    loads: int
    stores: int
    plain: int
    slow: int
    gathers: int  # and scatters
    masks: int
    barriers: int
    loops: int  # that were entered
    # A load of bytes that an earlier call stored, with no barrier since. Of several such loads,
    # this is the one with the latest store. `calls_back` counts this core's calls, or is 0 if none.
    calls_back: int
    load_site: int
    store_site: int
    address: int


class Fault(NamedTuple):
    """Why a launch stopped early. Absent numbers are -1."""

    kind: str  # "invalid", "out-of-bounds", "deadlock", "trap", or "limit" if too long for `sim`
    argument: int
    site: int
    shape_site: int  # where the valid shape of the tile involved was set
    block: int
    message: str


@dataclass(frozen=True)
class Legend:
    """Maps the site and tile numbers in a compiled kernel back to the IR."""

    kernel: Kernel
    sites: list[Stmt]
    slots: list[tuple[TileGroup, int]]
    pointers: list[Param]

    def error(self, fault: Fault) -> LaunchError:
        return (TrapError if fault.kind == "trap" else LaunchError)(self.explain(fault))

    def explain(self, fault: Fault) -> str:
        text = f"{self.kernel.name}, block {fault.block}: "
        if fault.argument >= 0:
            text += f"argument {self.pointers[fault.argument].name}: "
        text += fault.message
        if fault.site >= 0:
            location = self.sites[fault.site].location
            text = f"{location}: {text}\n{location.excerpt()}"
        if fault.shape_site >= 0:
            location = self.sites[fault.shape_site].location
            text += f"\n  the valid shape was set at {location}: {location.text.strip()}"
        return text


class Tables(NamedTuple):
    """The engine's rows of 64-bit integers, in the order that it numbers them."""

    events: Array
    accesses: Array
    conflicts: Array
    inexact_divisions: Array
    hazards: Array
    register_work: Array


class _Operands(Sequence[list[Access]]):
    def __init__(self, accesses: Rows[Access], event_count: int):
        self._accesses = accesses
        counts = np.bincount(accesses.columns.event, minlength=event_count)
        self._starts = np.concatenate([[0], np.cumsum(counts)]).data

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, event: Any) -> Any:
        return [self._accesses[i] for i in range(self._starts[event], self._starts[event + 1])]


@dataclass(frozen=True)
class Trace:
    """One launch's record.

    It can have millions of rows, so a check narrows them down by columns before it loops.
    """

    legend: Legend
    block_dim: int
    tables: Tables
    fault: Fault | None
    overshoots: tuple[Fault, ...] = ()  # the faults that its leeway let pass

    @functools.cached_property
    def events(self) -> Rows[Event]:
        return Rows(Event, self.tables.events)

    @functools.cached_property
    def accesses(self) -> Rows[Access]:
        return Rows(Access, self.tables.accesses)

    @functools.cached_property
    def conflicts(self) -> Rows[Conflict]:
        return Rows(Conflict, self.tables.conflicts)

    @functools.cached_property
    def hazards(self) -> Rows[Hazard]:
        return Rows(Hazard, self.tables.hazards)

    @functools.cached_property
    def register_work(self) -> Rows[RegisterWork]:
        return Rows(RegisterWork, self.tables.register_work)

    @property
    def inexact_divisions(self) -> list[int]:
        """The sites at which // or % did not do as Python's would."""
        return self.tables.inexact_divisions.tolist()

    def fingerprint(self) -> tuple[bytes, ...]:
        """Equal for two launches of a kernel that did the same, whatever values they stored."""
        accesses, digest = hashlib.sha256(), Access._fields.index("digest")
        for start in range(0, len(self.accesses), _ROWS_IN_CACHE):
            rows = self.accesses.array[start : start + _ROWS_IN_CACHE].copy()
            rows[:, digest] = 0
            accesses.update(rows.data)
        others = (table for table in self.tables if table is not self.tables.accesses)
        return accesses.digest(), *(hashlib.sha256(table.data).digest() for table in others)

    @functools.cached_property
    def ops(self) -> list[Op]:
        """Per event."""
        return list(map(self.legend.sites.__getitem__, self._sites.tolist()))  # type: ignore[arg-type]

    @functools.cached_property
    def operands(self) -> Sequence[list[Access]]:
        """Per event."""
        return _Operands(self.accesses, len(self.events))

    @functools.cached_property
    def _sites(self) -> Array:
        return self.events.columns.site.copy()

    @functools.cached_property
    def ops_by_site(self) -> dict[int, Op]:
        """Those that ran."""
        sites = np.flatnonzero(np.bincount(self._sites)).tolist()
        return {site: self.legend.sites[site] for site in sites}  # type: ignore[misc]

    @functools.cached_property
    def access_events(self) -> Array:
        return self.accesses.columns.event.copy()

    def per_event(self, fact: Callable[[Op], Any], dtype: type = bool) -> Array:
        """A fact about each event's op."""
        by_site: Array = np.zeros(len(self.legend.sites), dtype)
        by_site[list(self.ops_by_site)] = list(map(fact, self.ops_by_site.values()))
        return by_site[self._sites]

    def per_access(self, fact: Callable[[Op], Any]) -> Array:
        return self.per_event(fact)[self.access_events]

    def group_of(self, access: Access) -> TileGroup:
        return self.legend.slots[access.tile][0]

    def core_name(self, core: int) -> str:
        block, place = divmod(core, CORES_PER_BLOCK)
        if place == 0:
            return f"block {block} cube"
        return f"block {block} vector" + (f" {place - 1}" if self.legend.kernel.is_mixed else "")
