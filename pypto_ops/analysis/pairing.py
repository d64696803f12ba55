"""Pairs each wait in a trace with the signals that release it: mutexes, flags and unit flags."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from pypto_ops.analysis.findings import Finding, finding
from pypto_ops.ir.enums import (
    MUTEX_COUNT,
    AccPhase,
    CrossCoreSyncMode,
    MemorySpace,
    STPhase,
    SyncCoreType,
)
from pypto_ops.ir.nodes import Op
from pypto_ops.ir.trace import CORES_PER_BLOCK, Access, Trace

_FRACTAL_BYTES = 1024
_MOST_PENDING_SIGNALS = 15
_CROSS_CORE_IDS = 16

Channel = tuple[Hashable, ...]


class Pairing:
    def __init__(self, trace: Trace):
        self.trace = trace
        # Per event: the events that must finish before it starts.
        self.signals: list[list[int]] = [[] for _ in trace.events]
        # Those of the signals that are unit flags.
        self.unit_signals: dict[int, list[int]] = {}
        # The waits whose signal never comes, and why: (what is missing, a related event, the fix).
        self.unanswered: dict[int, tuple[str, int | None, str]] = {}
        self.findings: list[Finding] = []
        self.spare_signals: list[int] = []  # cross-core sets that nothing waits for

        self._sent: dict[tuple[int, Channel], list[int]] = defaultdict(list)
        self._received: Counter[tuple[int, int, Channel]] = Counter()
        self._waits: list[tuple[int, int, Channel, int]] = []  # event, sender, channel, ordinal
        self._holders: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._unlocks: dict[tuple[int, int], int | None] = {}  # (manual lock, id) -> its unlock
        self._unit_flags: dict[int, _UnitFlags] = defaultdict(_UnitFlags)
        self._cores = list(_all_cores(trace))

        for index, call in enumerate(trace.ops):
            if mask := trace.events[index].mutexes:
                for mutex in _bits(mask):
                    self._holders[trace.events[index].core, mutex].append(index)
            if call.definition.family == "mutex":
                self._manual_mutex(index, call)
            elif call.definition.family in ("flag", "cross_core", "sync_all"):
                self._flag(index, call)
            elif call.args.get("phase") not in (None, AccPhase.Unspecified, STPhase.Unspecified):
                self._unit_flag(index, call.args["phase"])
        self._pair_mutexes()
        self._pair_flags()

    def _report(self, headline: str, events: list[int], fix: str) -> None:
        self.findings.append(finding(self.trace, "sync", headline, events, fix))

    # Mutexes: the holders of one id go in the order in which they were issued.

    def _manual_mutex(self, index: int, call: Op) -> None:
        event = self.trace.events[index]
        holders = self._holders[event.core, event.value]
        if not 0 <= event.value < MUTEX_COUNT:
            return self._report(f"there is no mutex {event.value}", [index], "use ids 0 to 31")
        if call.definition.name == "mutex_lock":
            holders.append(index)
            self._unlocks[index, event.value] = None
            return
        for lock in reversed(holders):
            is_open = self._unlocks.get((lock, event.value), lock) is None
            if is_open and self.trace.ops[lock].pipe is call.pipe:
                self._unlocks[lock, event.value] = index
                return
        self._report(
            f"mutex {event.value} is unlocked on pipe {call.pipe.name}, which does not hold it",
            [index],
            "call mutex_lock first, with the same pipe and id",
        )

    def _pair_mutexes(self) -> None:
        for (_, mutex), holders in self._holders.items():
            fix = f"call mutex_unlock for id {mutex}, on the pipe that locked it"
            for holder, successor in zip(holders, [*holders[1:], None], strict=True):
                release = self._unlocks.get((holder, mutex), holder)
                if successor is None:
                    if release is None:
                        self._report(f"mutex {mutex} is never unlocked", [holder], fix)
                elif release is None:
                    self.unanswered[successor] = (
                        f"mutex {mutex}, which is never unlocked",
                        holder,
                        fix,
                    )
                else:
                    self.signals[successor].append(release)

    # Flags: on each channel, a core's nth wait takes the nth set of every sender.

    def _flag(self, index: int, call: Op) -> None:
        core, name = self.trace.events[index].core, call.definition.name
        for channel, partners in self._channels(index, call):
            if name in ("sync_src", "set_cross_core", "sync_all"):
                self._sent[core, channel].append(index)
                self._check_backlog(index, core, channel, partners)
            if name in ("sync_dst", "wait_cross_core", "sync_all"):
                for sender in partners:
                    self._waits.append(
                        (index, sender, channel, self._received[sender, core, channel])
                    )
                    self._received[sender, core, channel] += 1

    def _channels(self, index: int, call: Op) -> Iterator[tuple[Channel, list[int]]]:
        """Each channel that an op uses, with the cores at its other end."""
        _, core, _, value = self.trace.events[index]
        place = core % CORES_PER_BLOCK
        cube = core - place
        mode: Any = call.args.get("sync_mode") or call.args.get("core_type")
        if mode is None:
            pipes = f"{call.args['set_pipe'].name} to {call.args['wait_pipe'].name}"
            yield (f"flag {value} from {pipes}",), [core]
        elif mode in (CrossCoreSyncMode.INTER_BLOCK, *SyncCoreType):
            label = "sync_all" if isinstance(mode, SyncCoreType) else f"cross-core flag {value}"
            alike = [c for c in self._cores if (c % CORES_PER_BLOCK == 0) == (place == 0)]
            yield (label, mode), self._cores if mode is SyncCoreType.MIX else alike
        elif mode is CrossCoreSyncMode.INTER_SUBBLOCK:
            yield (f"cross-core flag {value}", mode), [cube + 1, cube + 2]
        elif place:
            yield (f"cross-core flag {value}", place), [cube]
        else:
            second, flag = divmod(value, _CROSS_CORE_IDS)
            for vector in (1 + second,) if mode is CrossCoreSyncMode.UNICAST_BLOCK else (1, 2):
                yield (f"cross-core flag {flag}", vector), [cube + vector]

    def _check_backlog(self, index: int, core: int, channel: Channel, receivers: list[int]) -> None:
        sets = self._sent[core, channel]
        pending = len(sets) - min(self._received[core, other, channel] for other in receivers)
        if self.trace.ops[index].definition.family == "flag" and pending == 2:
            self._report(
                f"{channel[0]} is set again before it is waited for, and a flag is only one bit",
                [index, sets[-2]],
                "wait for it between the two sets, or give them different ids",
            )
        elif pending == _MOST_PENDING_SIGNALS + 1:
            self._report(
                f"{channel[0]} can have {pending} signals pending, one too many",
                [index],
                "make the sender wait for a flag from the receiver",
            )

    def _pair_flags(self) -> None:
        for wait, sender, channel, ordinal in self._waits:
            sets = self._sent[sender, channel]
            if ordinal < len(sets):
                self.signals[wait].append(sets[ordinal])
            elif wait not in self.unanswered:
                self.unanswered[wait] = (
                    f"{channel[0]} from {self.trace.core_name(sender)}: this is wait number "
                    f"{ordinal + 1}, and that core has sent {len(sets)}",
                    None,
                    "signal once for each wait, on every path and from every core that takes part",
                )
        for (sender, channel), sets in self._sent.items():
            partners = dict(self._channels(sets[0], self.trace.ops[sets[0]])) if sets else {}
            taken = min(
                (self._received[sender, c, channel] for c in partners.get(channel, ())), default=0
            )
            if taken < len(sets) and self.trace.ops[sets[0]].definition.family == "cross_core":
                self.spare_signals.append(sets[taken])
            elif taken < len(sets):
                self._report(
                    f"{channel[0]} is still set at the end, so the next kernel would see it",
                    [sets[taken]],
                    "wait for it once for each set",
                )

    # Unit flags: one per fractal of L0C.

    def _unit_flag(self, index: int, phase: AccPhase | STPhase) -> None:
        trace = self.trace
        is_matmul = isinstance(phase, AccPhase)
        tiles = [x for x in trace.operands[index] if x.tile >= 0]
        in_l0c = [x for x in tiles if trace.group_of(x).type.target_memory is MemorySpace.Acc]
        if not in_l0c:
            return
        fractals = _fractals(in_l0c[-1])
        flags = self._unit_flags[trace.events[index].core]
        changes = flags.changes_of(fractals)
        if fractals & (flags.full if is_matmul else ~flags.full):
            fix = (
                "give the last read of the accumulator phase=pl.STPhase.Final"
                if is_matmul
                else "give the last matmul into the accumulator phase=pl.AccPhase.Final"
            )
            need = f"the accumulator's unit flag to be {0 if is_matmul else 1}"
            self.unanswered[index] = (need, flags.last_user, fix)
        self.signals[index] += changes
        self.unit_signals[index] = changes
        flags.last_user = index
        if phase.name == "Final":
            flags.change(fractals, index, is_full=is_matmul)


class _UnitFlags:
    def __init__(self) -> None:
        self.full = 0  # one bit per fractal
        self.last_user: int | None = None
        self._changes: list[tuple[int, int]] = []  # (fractals, the event that last changed them)

    def changes_of(self, fractals: int) -> list[int]:
        return [event for changed, event in self._changes if changed & fractals]

    def change(self, fractals: int, event: int, is_full: bool) -> None:
        self.full = self.full | fractals if is_full else self.full & ~fractals
        kept = [(changed & ~fractals, old) for changed, old in self._changes if changed & ~fractals]
        self._changes = [*kept, (fractals, event)]


def _fractals(access: Access) -> int:
    column = (1 << -(-access.lines // 16)) - 1
    starts = (access.begin + panel * access.panel_bytes for panel in range(access.panels))
    mask = 0
    for start in starts:
        mask |= column << start // _FRACTAL_BYTES
    return mask


def _bits(mask: int) -> Iterator[int]:
    while mask:
        highest = mask.bit_length() - 1
        yield highest
        mask ^= 1 << highest


def _all_cores(trace: Trace) -> Iterator[int]:
    kernel = trace.legend.kernel
    places = (
        (0, 1, 2) if kernel.is_mixed else (0,) if kernel.programs[0].core.value == "cube" else (1,)
    )
    return (CORES_PER_BLOCK * block + place for block in range(trace.block_dim) for place in places)
