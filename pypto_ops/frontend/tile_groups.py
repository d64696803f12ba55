"""Declares tiles and tile groups, and keeps each group's cursor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.frontend.values import Symbolic
from pypto_ops.ir import scalars
from pypto_ops.ir.enums import MEMORIES, MUTEX_COUNT
from pypto_ops.ir.nodes import Const, Expr, Slot, TileGroup, Var
from pypto_ops.ir.tile_type import TileType, check_allocatable, is_int, reserved_bytes

MAX_DEPTH = 1024


class GroupHandle(Symbolic):
    """A ring of tiles. The cursor starts on the last slot, so the first `next()` gives slot 0."""

    def __init__(self, group: TileGroup, follows: GroupHandle | None = None):
        self.group = group
        self._depth = len(group.addresses)
        self._cursor: Var = follows._cursor if follows else Var(scalars.INT64, "cursor")
        if not follows:
            builder().assign(self._cursor, scalars.scalar(self._depth - 1))

    def __repr__(self) -> str:
        return f"<group of {self._depth} {self.group.type} tiles>"

    def __len__(self) -> int:
        return self._depth

    @intrinsic
    def next(self) -> Any:
        """Advances the cursor, and returns the tile under it."""
        builder().assign(self._cursor, self._step(1))
        return self.current()

    @intrinsic
    def current(self) -> Any:
        """The tile under the cursor."""
        return self._tile(self._cursor)

    @intrinsic
    def previous(self) -> Any:
        """The tile one behind the cursor."""
        return self._tile(self._step(self._depth - 1))

    def __getitem__(self, index: Any) -> Any:
        """The tile in one slot. The index does not wrap, and the cursor plays no part."""
        slot = scalars.index(index, "a slot number")
        if isinstance(slot, Const) and not 0 <= slot.value < self._depth:
            raise CompileError(f"slot {slot.value} is outside a group of {self._depth}")
        return Slot(self.group.type, self.group, slot)

    def _step(self, count: int) -> Expr:
        return scalars.binary("%", scalars.binary("+", self._cursor, count), self._depth)

    def _tile(self, slot: Expr) -> Expr:
        self._cursor.name = f"{self.group.name}_cursor"
        return builder().snapshot(self[slot if self._depth > 1 else 0])


def declare(type: Any, addresses: Any, mutex_ids: Any, depth: Any) -> TileGroup:
    if not isinstance(type, TileType):
        raise CompileTypeError(f"a tile's type must be a pl.TileType, got {type!r}")
    check_allocatable(type)
    ids = _slot_ids(mutex_ids, depth)
    return _add_group(type, _slot_addresses(addresses, len(ids), type), ids)


def declare_view(type: TileType) -> Slot:
    return Slot(type, _add_group(type, (), ()), scalars.scalar(0))


def _add_group(
    type: TileType, addresses: tuple[int, ...], ids: tuple[tuple[int, ...], ...]
) -> TileGroup:
    # It is named by the first Python name that it is assigned to.
    group = TileGroup("", type, addresses, ids, builder().location)
    builder().program.groups.append(group)
    return group


def _slot_ids(mutex_ids: Any, depth: Any) -> tuple[tuple[int, ...], ...]:
    if depth is not None and not (is_int(depth) and 0 < depth <= MAX_DEPTH):
        raise CompileError(f"depth must be a constant from 1 to {MAX_DEPTH}, got {depth!r}")
    if mutex_ids == "auto":
        mutex_ids = _unused_ids(depth or 0)
    if not isinstance(mutex_ids, Sequence | None):
        raise CompileTypeError(f"mutex_ids must be a list, got {mutex_ids!r}")
    if not mutex_ids:
        if depth is None:
            raise CompileError("a tile group needs mutex_ids or depth")
        return ((),) * depth
    slots = tuple(tuple(ids) if isinstance(ids, list | tuple) else (ids,) for ids in mutex_ids)
    if depth not in (None, len(slots)):
        raise CompileError(f"depth is {depth}, but mutex_ids names {len(slots)} slots")
    for ids in slots:
        if not all(is_int(i) and 0 <= i < MUTEX_COUNT for i in ids):
            raise CompileError(
                f"mutex ids must be constants from 0 to {MUTEX_COUNT - 1}, got {list(ids)}"
            )
        if len(set(ids)) != len(ids):
            raise CompileError(f"a slot cannot hold one mutex id twice, got {list(ids)}")
        if len(ids) != len(slots[0]):
            raise CompileError("every slot of a group must hold equally many mutex ids")
    return slots


def _unused_ids(count: int) -> list[int]:
    """From the top, away from the ids that later groups are likely to name."""
    used = {i for group in builder().program.groups for ids in group.mutex_ids for i in ids}
    free = [i for i in reversed(range(MUTEX_COUNT)) if i not in used]
    if len(free) < count:
        raise CompileError(f"this group needs {count} mutex ids, and only {len(free)} are unused")
    return free[:count]


def _slot_addresses(addresses: Any, depth: int, type: TileType) -> tuple[int, ...]:
    if is_int(addresses):
        addresses = [addresses + slot * reserved_bytes(type) for slot in range(depth)]
    if not isinstance(addresses, list | tuple) or not all(map(is_int, addresses)):
        raise CompileTypeError(f"an address must be known at compile time, got {addresses!r}")
    if len(addresses) != depth:
        raise CompileError(
            f"a group of {depth} slots needs {depth} addresses, got {len(addresses)}"
        )
    memory = MEMORIES[type.target_memory]
    for address in addresses:
        if address < 0 or address % memory.alignment:
            raise CompileError(
                f"an address in {memory.name} must be a non-negative multiple of "
                f"{memory.alignment}, got {address:#x}"
            )
    return tuple(addresses)
