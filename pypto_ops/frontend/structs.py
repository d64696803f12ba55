"""Mutable records.

All structs of one type share one array per field. A struct value is an index into those arrays, so
it is a reference, as in Python, and paths that hold different structs can join.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.frontend.builder import builder
from pypto_ops.frontend.values import Handle, Symbolic
from pypto_ops.ir import scalars
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.nodes import Array, ArrayItem, AssignItem, Bounded, Const, Expr, For, Var

MAX_ITEMS = 1 << 14

Field = tuple[str, DataType, int | None]  # name, type, and length if it is an array


class StructType:
    def __init__(self, name: str, fields: tuple[Field, ...]):
        self.name = name
        self.lengths = {field: length for field, _, length in fields}
        self.arrays = {field: Array(dtype, f"{name}.{field}") for field, dtype, _ in fields}
        self._count = 0

    def allocate(self, count: int) -> Expr:
        """Makes room for more structs, and returns the index of the first."""
        first, self._count = self._count, self._count + count
        for field, array in self.arrays.items():
            array.length = self._count * (self.lengths[field] or 1)
        if sum(array.length for array in self.arrays.values()) > MAX_ITEMS:
            raise CompileError(f"the structs of one type can hold {MAX_ITEMS} numbers in all")
        return scalars.scalar(first)


@dataclass(frozen=True, eq=False)
class Struct(Handle):
    kind: StructType

    def __repr__(self) -> str:
        return f"<struct {self.kind.name}>"

    def field(self, name: str) -> Items:
        if name not in self.kind.arrays:
            raise CompileError(
                f"{self!r} has no field {name}; it has {', '.join(self.kind.arrays)}"
            )
        length = self.kind.lengths[name] or 1
        return Items(scalars.binary("*", self.index, length), (self.kind.arrays[name], length))

    def get(self, name: str) -> Any:
        items = self.field(name)
        return items if self.kind.lengths[name] else items.get(0)

    def set(self, name: str, value: Any) -> None:
        items = self.field(name)
        if self.kind.lengths[name] is None:
            return items.set(0, value)
        new = list(value) if isinstance(value, list | tuple | Items) else None
        if new is None or len(new) != len(items):
            raise CompileTypeError(f"the field {name} takes {len(items)} numbers, got {value!r}")
        for position, item in enumerate(new):
            items.set(position, item)

    def copy_from(self, other: Struct) -> None:
        for name in self.kind.arrays:
            self.set(name, other.get(name))


@dataclass(frozen=True, eq=False)
class StructArray(Handle):
    kind: tuple[StructType, int]

    def __repr__(self) -> str:
        return f"<array of {self.kind[1]} struct {self.kind[0].name}>"

    def get(self, key: Any) -> Struct:
        index = scalars.binary("+", self.index, _bounded(key, self.kind[1]))
        return Struct(builder().snapshot(index), self.kind[0])

    def set(self, key: Any, value: Any) -> None:
        if not isinstance(value, Struct) or value.kind is not self.kind[0]:
            raise CompileTypeError(f"{self!r} cannot hold {value!r}")
        self.get(key).copy_from(value)


@dataclass(frozen=True, eq=False)
class Items(Handle):
    """An array field of one struct."""

    kind: tuple[Array, int]

    def __repr__(self) -> str:
        return f"<array {self.kind[0].name}>"

    def __len__(self) -> int:
        return self.kind[1]

    def __iter__(self) -> Iterator[Expr]:
        return map(self.get, range(len(self)))

    def get(self, key: Any) -> Expr:
        array = self.kind[0]
        return builder().snapshot(ArrayItem(array.type, array, self._position(key)))

    def set(self, key: Any, value: Any) -> None:
        array = self.kind[0]
        item = scalars.convert(scalars.scalar(value, array.name), scalars.dtype_of(array))
        builder().emit(AssignItem(builder().location, array, self._position(key), item))

    def _position(self, key: Any) -> Expr:
        return scalars.binary("+", self.index, _bounded(key, len(self)))


def declare(count: int, name: Any, initial: dict[str, Any]) -> StructArray:
    if not isinstance(name, str) or not name.isidentifier():
        raise CompileTypeError(f"a struct's name must be an identifier in quotes, got {name!r}")
    if not initial:
        raise CompileError("a struct needs at least one field")
    fields = tuple(_field(field, value) for field, value in initial.items())
    kind = builder().struct_types.setdefault((name, fields), StructType(name, fields))
    first = kind.allocate(count)
    index = first if count == 1 else Var(scalars.INT64, "index")
    with builder().inside([]) as body:
        for field, value in initial.items():
            Struct(index, kind).set(field, value)
    if isinstance(index, Var):
        stop = scalars.binary("+", first, count)
        body = [For(builder().location, index, first, stop, scalars.scalar(1), body)]
    builder().block += body
    return StructArray(first, (kind, count))


def _field(name: str, value: Any) -> Field:
    is_array = isinstance(value, list | tuple | Items)
    items = list(value) if is_array else [value]
    if not items or any(isinstance(item, Symbolic) for item in items):
        raise CompileTypeError(f"the field {name} must be a number or a list of them")
    dtype = DataType.BOOL
    for item in items:
        dtype = scalars.promote(dtype, scalars.dtype_of(scalars.scalar(item, f"the field {name}")))
    return name, dtype, len(items) if is_array else None


def _bounded(key: Any, count: int) -> Expr:
    index = scalars.index(key, "an index")
    if not isinstance(index, Const):
        return Bounded(scalars.INT64, index, count)
    if index.value not in range(count):
        raise CompileError(f"index {index.value} is outside 0 to {count - 1}")
    return index
