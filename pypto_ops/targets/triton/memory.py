"""Turns on-chip memory into SSA values, as mem2reg does.

A write emits nothing, and is only recorded in a history. A read searches back through the history
for the write that covers its rectangle. If a valid shape or a slot is known only at run time, no
one write can be proved to cover it. The candidates are then merged under masks, which is slower but
still right. Branches and loops carry only the values that some read has asked for.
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
    """A tile's bytes and their layout. Two places with one `format` lay elements out alike."""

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
class ReadRequest:
    """A request for a value of `shape` that holds the first `rows` and `cols` of a tile."""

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
    first_symbol: int
    statement: code.If
    sides: list[tuple[History, code.Block, Facts]]
    found: dict[ReadRequest, Value] = field(default_factory=dict)


@dataclass(eq=False)
class _LoopHead:
    """The start of any iteration. Until the body has been lowered, its `end` is not known."""

    before: History
    spans: frozenset[Span]
    first_symbol: int
    statement: code.Loop
    loop: steps.Repeat
    end: list[History] = field(default_factory=list)
    found: dict[tuple[ReadRequest, bool], Value] = field(default_factory=dict)
    unfinished: list[tuple[ReadRequest, Value, Value]] = field(default_factory=list)


@dataclass(eq=False)
class _LoopExit:
    before: History
    spans: frozenset[Span]
    first_symbol: int
    head: _LoopHead
    found: dict[ReadRequest, Value] = field(default_factory=dict)


History = _Write | _Join | _LoopHead | _LoopExit | None


class Memory:
    def __init__(self, builder: Builder):
        self.code = builder
        self.history: History = None

    def write(self, place: Place, starts: Any, stops: Any, value: Value) -> None:
        """Puts the start of `value` in the rectangle from `starts` to `stops`."""
        self.history = _Write(self.history, place, starts, stops, value)

    def read(self, request: ReadRequest, facts: Facts) -> Value:
        """The result may be of another shape than the one wanted."""
        return self._find(self.history, request, facts)

    def read_or_restart(self, request: ReadRequest, restarts: Scalar, facts: Facts) -> Value:
        """Reads an accumulator, or gives zeros if `restarts` holds.

        If `restarts` means "this is the loop's first iteration", the zeros are made before the
        loop.
        """
        event = self._latest(self.history, request)
        if isinstance(event, _LoopHead) and isinstance(extent := event.loop.extent, steps.Range):
            if (
                extent.is_first(restarts, facts)
                and _widened_before(request, event.first_symbol) == request
            ):
                return self._carried(event, request, from_zero=True)
        held = self._find_with_shape(self.history, request, facts)
        return values.where(self.code, [negate(restarts)], held, 0)

    def join(self, before: History, spans: frozenset[Span], first_symbol: int, *parts: Any) -> None:
        self.history = _Join(before, spans, first_symbol, *parts)

    def open_loop(
        self, spans: frozenset[Span], statement: code.Loop, loop: steps.Repeat
    ) -> _LoopHead:
        self.history = _LoopHead(self.history, spans, loop.first_symbol, statement, loop)
        return self.history

    def close_loop(self, head: _LoopHead) -> None:
        head.end.append(self.history)
        self._finish(head)
        self.history = _LoopExit(head.before, head.spans, head.first_symbol, head)

    def _latest(self, event: History, request: ReadRequest) -> History:
        """The last event that may have changed the requested bytes."""
        while event is not None:
            spans = event.place.spans if isinstance(event, _Write) else event.spans
            if _overlaps(spans, request.place.spans):
                break
            event = event.before
        return event

    def _find_with_shape(self, event: History, request: ReadRequest, facts: Facts) -> Value:
        return values.part_of(self.code, self._find(event, request, facts), request.shape)

    def _find(self, event: History, request: ReadRequest, facts: Facts) -> Value:
        if facts.proves(request.rows <= 0) or facts.proves(request.cols <= 0):
            event = None
        partial: list[tuple[_Write, list[Scalar]]] = []
        while isinstance(event := self._latest(event, request), _Write):
            is_here = equal(event.place.address, request.place.address)
            _check_agreement(event.place, request)
            if (is_sure := facts.decide(is_here)) is not False:
                _check_pitch(event.place, request, facts)
                write = self._transposed_for(event, request.place)
                stops = zip(write.stops, (request.rows, request.cols), strict=True)
                if is_sure and write.starts == (ZERO, ZERO):
                    if all(facts.proves(stop >= wanted) for stop, wanted in stops):
                        return self._merged(write.value, partial, request, facts)
                partial.append((write, [] if is_sure else [is_here]))
            event = event.before
        if event is None:
            older = values.undefined(self.code, request.place.dtype, request.shape)
        else:
            older = self._value_after(event, _widened_before(request, event.first_symbol))
        return self._merged(older, partial, request, facts)

    def _transposed_for(self, write: _Write, reader: Place) -> _Write:
        if write.place.is_by_columns == reader.is_by_columns:
            return write
        value = values.transposed(self.code, write.value)
        return replace(write, starts=write.starts[::-1], stops=write.stops[::-1], value=value)

    def _merged(
        self,
        value: Value,
        writes: list[tuple[_Write, list[Scalar]]],
        request: ReadRequest,
        facts: Facts,
    ) -> Value:
        for write, conditions in reversed(writes):
            new = values.part_of(
                self.code, write.value, request.shape, *(ZERO - x for x in write.starts)
            )
            if not value.is_undefined:
                tests = [
                    *conditions,
                    *values.within(request.shape, facts, write.stops, write.starts),
                ]
                new = values.where(
                    self.code, tests, new, values.part_of(self.code, value, request.shape)
                )
            value = new
        return value

    def _value_after(self, event: _Join | _LoopHead | _LoopExit, request: ReadRequest) -> Value:
        place = request.place
        if place.address.newest >= event.first_symbol:
            # The slot is chosen after the branch or loop starts, so every slot is carried through
            # it.
            slots = []
            for span in sorted(place.spans, key=lambda span: span[2]):
                slot = replace(place, address=constant(span[2]), spans=frozenset([span]))
                slots.append((slot.address, self._value_after(event, replace(request, place=slot))))
            (_, value), *others = slots
            for address, other in others:
                value = values.where(self.code, [equal(place.address, address)], other, value)
            return value
        if isinstance(event, _LoopHead):
            return self._carried(event, request)
        if request not in event.found:
            if isinstance(event, _Join):
                event.found[request] = self._after_branch(event, request)
            else:
                event.found[request] = self._after_loop(event, request)
        return event.found[request]

    def _after_branch(self, join: _Join, request: ReadRequest) -> Value:
        sources = []
        for history, block, facts in join.sides:
            with self.code.inside(block):
                sources.append(self._find_with_shape(history, request, facts))
        value = Value(request.place.name, request.place.dtype, request.shape)
        value.is_undefined = all(source.is_undefined for source in sources)
        join.statement.results.append((value, sources[0], sources[1]))
        return value

    def _carried(self, head: _LoopHead, request: ReadRequest, from_zero: bool = False) -> Value:
        if (request, from_zero) not in head.found:
            place = request.place
            with self.code.inside(head.statement.prologue):
                if from_zero:
                    first = values.filled(self.code, "zeros", place.dtype, request.shape, 0)
                else:
                    first = self._find_with_shape(head.before, request, head.loop.before)
            value = head.found[request, from_zero] = Value(place.name, place.dtype, request.shape)
            head.unfinished.append((request, value, first))
            if head.end:
                self._finish(head)
        return head.found[request, from_zero]

    def _finish(self, head: _LoopHead) -> None:
        while head.unfinished:
            request, value, first = head.unfinished.pop()
            head.statement.carried.append((value, first, self._at_end(head, request)))

    def _at_end(self, head: _LoopHead, request: ReadRequest) -> Value:
        with self.code.inside(head.statement.body):
            return self._find_with_shape(head.end[0], request, head.loop.body.facts)

    def _after_loop(self, exit: _LoopExit, request: ReadRequest) -> Value:
        head = exit.head
        if not head.loop.is_entered:
            return self._carried(head, request)
        last = self._at_end(head, request)
        for value, _, following in head.statement.carried:
            if following is last:
                return value
        with self.code.inside(head.statement.prologue):
            first = values.undefined(self.code, last.dtype, last.shape)
        value = Value(request.place.name, last.dtype, last.shape)
        head.statement.carried.append((value, first, last))
        return value


def _widened_before(request: ReadRequest, first_symbol: int) -> ReadRequest:
    """Widens a request until it uses only symbols that are made before a loop or branch."""
    extents = zip((request.rows, request.cols), request.shape, strict=True)
    rows, cols = (x if x.newest < first_symbol else constant(full) for x, full in extents)
    place = request.place
    if place.pitch is not None and place.pitch.newest >= first_symbol:
        place = replace(place, pitch=None)
    return replace(request, place=place, rows=rows, cols=cols)


def _check_agreement(written: Place, request: ReadRequest) -> None:
    read = request.place
    for a, b in _overlaps(written.spans, read.spans):
        if a[2] != b[2] or written.format != read.format:
            raise refusal(
                f"reinterpreted bytes: {read.name} may be read here as {written.name} wrote it, "
                "with another dtype, layout or start",
                fix="give the two tiles separate addresses, or write all that is read first",
                location=request.location,
            )


def _check_pitch(written: Place, request: ReadRequest, facts: Facts) -> None:
    read = request.place
    if not (written.pitch and read.pitch and facts.ask(equal(written.pitch, read.pitch))):
        raise refusal(
            f"reinterpreted bytes: {read.name} may be read here with another pitch than it was "
            "written with",
            fix="give a product's tiles compact=1, and keep a tile's valid shape until it is read",
            location=request.location,
        )
