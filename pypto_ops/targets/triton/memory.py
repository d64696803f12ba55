"""On-chip memory as values.

Writes are only noted, in a history. A read goes back through it to the write that holds the
rectangle that it wants. Where that cannot be proved, because a valid shape or a slot is known only
at run time, the candidates are merged under masks, which is slower but still right. Branches and
loops hand on just the values that some read has asked for.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from pypto_ops.errors import Location
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import MemorySpace, TensorLayout
from pypto_ops.ir.tile_type import FRACTAL_ROWS, pitch_mode, reserved_bytes
from pypto_ops.targets.triton import code, steps, values
from pypto_ops.targets.triton.code import Builder, Shape, Value
from pypto_ops.targets.triton.facts import Facts
from pypto_ops.targets.triton.steps import Tile, refusal
from pypto_ops.targets.triton.symbolic import ZERO, Scalar, constant, equal, negate

Span = tuple[int, MemorySpace, int, int]  # a core, its buffer, and the first and last byte


def spans_of(tile: Tile) -> frozenset[Span]:
    space, size = tile.type.target_memory, reserved_bytes(tile.type)
    return frozenset((core, space, x, x + size - 1) for core in tile.owners for x in tile.addresses)


def _overlaps(a: frozenset[Span], b: frozenset[Span]) -> list[tuple[Span, Span]]:
    return [(x, y) for x in a for y in b if x[:2] == y[:2] and x[2] <= y[3] and y[2] <= x[3]]


@dataclass(frozen=True)
class Place:
    """A tile's bytes, and how its elements lie in them. Two of one `format` agree on that."""

    name: str = field(compare=False)
    address: Scalar
    spans: frozenset[Span]
    dtype: DataType  # BOOL for the bits of a mask
    format: tuple[Any, ...]
    pitch: Scalar | None  # of a fractal layout, or None if that is no longer known
    is_by_columns: bool

    @staticmethod
    def of(tile: Tile, as_bits: bool = False) -> Place:
        kind = tile.type
        is_by_columns = kind.layout in (TensorLayout.DN, TensorLayout.ZN)
        lines, length = kind.shape[::-1] if is_by_columns else kind.shape
        pitch, mode = ZERO, pitch_mode(kind)
        if kind.layout not in (TensorLayout.ND, TensorLayout.DN):
            pitch = (tile.cols if is_by_columns else tile.rows) if mode else constant(lines)
            if pitch.op == "const" or lines <= FRACTAL_ROWS:
                valid = max(pitch.data, 1) if pitch.op == "const" else lines
                pitch = constant(min(-(-valid // FRACTAL_ROWS) * FRACTAL_ROWS, lines))
        dtype = DataType.BOOL if as_bits else kind.dtype
        format = (dtype, length, pitch is ZERO, mode == 2)
        return Place(tile.name, tile.address, spans_of(tile), dtype, format, pitch, is_by_columns)


@dataclass(frozen=True)
class Want:
    """A value of `shape` that equals the first `rows` and `cols` of a tile."""

    place: Place
    rows: Scalar
    cols: Scalar
    shape: Shape
    location: Location = field(compare=False)  # of the op that reads it


@dataclass(eq=False)
class _Write:
    before: History
    place: Place
    starts: tuple[Scalar, Scalar]
    stops: tuple[Scalar, Scalar]
    value: Value


@dataclass(eq=False)
class _Join:
    before: History
    spans: frozenset[Span]
    birth: int
    statement: code.If
    sides: list[tuple[History, code.Block, Facts]]
    found: dict[Want, Value] = field(default_factory=dict)


@dataclass(eq=False)
class _Head:
    """The start of any iteration. Until the body has been lowered, its `end` is not known."""

    before: History
    spans: frozenset[Span]
    birth: int
    statement: code.Loop
    loop: steps.Repeat
    end: list[History] = field(default_factory=list)
    found: dict[tuple[Want, bool], Value] = field(default_factory=dict)
    unfinished: list[tuple[Want, Value, Value]] = field(default_factory=list)


@dataclass(eq=False)
class _Exit:
    before: History
    spans: frozenset[Span]
    birth: int
    head: _Head
    found: dict[Want, Value] = field(default_factory=dict)


History = _Write | _Join | _Head | _Exit | None


class Memory:
    def __init__(self, builder: Builder):
        self.code = builder
        self.history: History = None

    def write(self, place: Place, starts: Any, stops: Any, value: Value) -> None:
        """Puts the start of `value` in the rectangle from `starts` to `stops`."""
        self.history = _Write(self.history, place, starts, stops, value)

    def read(self, want: Want, facts: Facts) -> Value:
        """The result may be of another shape than the one wanted."""
        return self._find(self.history, want, facts)

    def read_or_restart(self, want: Want, restarts: Scalar, facts: Facts) -> Value:
        """Zeros where `restarts` holds. For a loop's first iteration, they are made before it."""
        event = self._latest(self.history, want)
        if isinstance(event, _Head) and isinstance(extent := event.loop.extent, steps.Range):
            if extent.is_first(restarts, facts) and _outliving(want, event.birth) == want:
                return self._carried(event, want, from_zero=True)
        held = self._fitted(self.history, want, facts)
        return values.where(self.code, [negate(restarts)], held, 0)

    def join(self, before: History, spans: frozenset[Span], birth: int, *parts: Any) -> None:
        self.history = _Join(before, spans, birth, *parts)

    def open_loop(self, spans: frozenset[Span], statement: code.Loop, loop: steps.Repeat) -> _Head:
        self.history = _Head(self.history, spans, loop.birth, statement, loop)
        return self.history

    def close_loop(self, head: _Head) -> None:
        head.end.append(self.history)
        self._finish(head)
        self.history = _Exit(head.before, head.spans, head.birth, head)

    def _latest(self, event: History, want: Want) -> History:
        """The last event that may have changed what is wanted."""
        while event is not None:
            spans = event.place.spans if isinstance(event, _Write) else event.spans
            if _overlaps(spans, want.place.spans):
                break
            event = event.before
        return event

    def _fitted(self, event: History, want: Want, facts: Facts) -> Value:
        return values.part_of(self.code, self._find(event, want, facts), want.shape)

    def _find(self, event: History, want: Want, facts: Facts) -> Value:
        if facts.proves(want.rows <= 0) or facts.proves(want.cols <= 0):
            event = None
        partial: list[tuple[_Write, list[Scalar]]] = []
        while isinstance(event := self._latest(event, want), _Write):
            is_here = equal(event.place.address, want.place.address)
            _check_agreement(event.place, want)
            if (is_sure := facts.decide(is_here)) is not False:
                _check_pitch(event.place, want, facts)
                write = self._turned(event, want.place)
                stops = zip(write.stops, (want.rows, want.cols), strict=True)
                if is_sure and write.starts == (ZERO, ZERO):
                    if all(facts.proves(stop >= wanted) for stop, wanted in stops):
                        return self._merged(write.value, partial, want, facts)
                partial.append((write, [] if is_sure else [is_here]))
            event = event.before
        if event is None:
            older = values.undefined(self.code, want.place.dtype, want.shape)
        else:
            older = self._handed_on(event, _outliving(want, event.birth))
        return self._merged(older, partial, want, facts)

    def _turned(self, write: _Write, reader: Place) -> _Write:
        if write.place.is_by_columns == reader.is_by_columns:
            return write
        value = values.transposed(self.code, write.value)
        return replace(write, starts=write.starts[::-1], stops=write.stops[::-1], value=value)

    def _merged(
        self, value: Value, writes: list[tuple[_Write, list[Scalar]]], want: Want, facts: Facts
    ) -> Value:
        for write, conditions in reversed(writes):
            new = values.part_of(
                self.code, write.value, want.shape, *(ZERO - x for x in write.starts)
            )
            if not value.is_undefined:
                tests = [*conditions, *values.within(want.shape, facts, write.stops, write.starts)]
                new = values.where(
                    self.code, tests, new, values.part_of(self.code, value, want.shape)
                )
            value = new
        return value

    def _handed_on(self, event: _Join | _Head | _Exit, want: Want) -> Value:
        place = want.place
        if place.address.newest >= event.birth:
            # The slot is chosen later, so every slot is handed on.
            slots = []
            for span in sorted(place.spans, key=lambda span: span[2]):
                slot = replace(place, address=constant(span[2]), spans=frozenset([span]))
                slots.append((slot.address, self._handed_on(event, replace(want, place=slot))))
            (_, value), *others = slots
            for address, other in others:
                value = values.where(self.code, [equal(place.address, address)], other, value)
            return value
        if isinstance(event, _Head):
            return self._carried(event, want)
        if want not in event.found:
            is_join = isinstance(event, _Join)
            event.found[want] = (self._joined if is_join else self._left)(event, want)  # type: ignore[arg-type]
        return event.found[want]

    def _joined(self, join: _Join, want: Want) -> Value:
        sources = []
        for history, block, facts in join.sides:
            with self.code.inside(block):
                sources.append(self._fitted(history, want, facts))
        value = Value(want.place.name, want.place.dtype, want.shape)
        value.is_undefined = all(source.is_undefined for source in sources)
        join.statement.results.append((value, sources[0], sources[1]))
        return value

    def _carried(self, head: _Head, want: Want, from_zero: bool = False) -> Value:
        if (want, from_zero) not in head.found:
            place = want.place
            with self.code.inside(head.statement.prologue):
                if from_zero:
                    first = values.filled(self.code, "zeros", place.dtype, want.shape, 0)
                else:
                    first = self._fitted(head.before, want, head.loop.before)
            value = head.found[want, from_zero] = Value(place.name, place.dtype, want.shape)
            head.unfinished.append((want, value, first))
            if head.end:
                self._finish(head)
        return head.found[want, from_zero]

    def _finish(self, head: _Head) -> None:
        while head.unfinished:
            want, value, first = head.unfinished.pop()
            head.statement.carried.append((value, first, self._at_end(head, want)))

    def _at_end(self, head: _Head, want: Want) -> Value:
        with self.code.inside(head.statement.body):
            return self._fitted(head.end[0], want, head.loop.body.facts)

    def _left(self, exit: _Exit, want: Want) -> Value:
        head = exit.head
        if not head.loop.is_entered:
            return self._carried(head, want)
        last = self._at_end(head, want)
        for value, _, following in head.statement.carried:
            if following is last:
                return value
        with self.code.inside(head.statement.prologue):
            first = values.undefined(self.code, last.dtype, last.shape)
        value = Value(want.place.name, last.dtype, last.shape)
        head.statement.carried.append((value, first, last))
        return value


def _outliving(want: Want, birth: int) -> Want:
    """At least as much as `want`, in terms that are known before a loop or branch."""
    extents = zip((want.rows, want.cols), want.shape, strict=True)
    rows, cols = (x if x.newest < birth else constant(full) for x, full in extents)
    place = want.place
    if place.pitch is not None and place.pitch.newest >= birth:
        place = replace(place, pitch=None)
    return replace(want, place=place, rows=rows, cols=cols)


def _check_agreement(written: Place, want: Want) -> None:
    read = want.place
    for a, b in _overlaps(written.spans, read.spans):
        if a[2] != b[2] or written.format != read.format:
            raise refusal(
                f"reinterpreted bytes: {read.name} may be read here as {written.name} wrote it, "
                "with another dtype, layout or start",
                fix="give the two tiles separate addresses, or write all that is read first",
                location=want.location,
            )


def _check_pitch(written: Place, want: Want, facts: Facts) -> None:
    read = want.place
    if not (written.pitch and read.pitch and facts.ask(equal(written.pitch, read.pitch))):
        raise refusal(
            f"reinterpreted bytes: {read.name} may be read here with another pitch than it was "
            "written with",
            fix="give a product's tiles compact=1, and keep a tile's valid shape until it is read",
            location=want.location,
        )
