"""Tiling keys: compile-time switches that a launch chooses with a dict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError, LaunchError
from pypto_ops.ir.tile_type import is_int

__all__ = ["TilingKeyField"]

_KEY_BITS = 64


class TilingKeyField:
    """One attribute of a tiling-key class. Inside the kernel, its name is a constant.

    Args:
        bits: The width of the field, which holds an index into `values`.
        values: The integers that a launch may choose.
    """

    def __init__(self, *, bits: int, values: Sequence[int]):
        if not is_int(bits) or not 0 < bits <= _KEY_BITS:
            raise CompileError(f"bits must be from 1 to {_KEY_BITS}, got {bits!r}")
        self.bits = bits
        self.values = tuple(values)
        if not self.values or not all(map(is_int, self.values)):
            raise CompileError(f"values must be one or more integers, got {values!r}")
        if len(set(self.values)) != len(self.values):
            raise CompileError(f"values must be distinct, got {values!r}")
        if len(self.values) > 1 << bits:
            raise CompileError(f"{len(self.values)} values do not fit in {bits} bits")


class TilingKey:
    """The fields of a tiling-key class. Its optional `is_valid(self, key)` refuses combinations."""

    def __init__(self, cls: type):
        classes = reversed(cls.__mro__) if isinstance(cls, type) else ()
        members = {name: value for base in classes for name, value in vars(base).items()}
        self.fields = {n: v for n, v in members.items() if isinstance(v, TilingKeyField)}
        if not self.fields:
            raise CompileTypeError(f"tiling_key must be a class of TilingKeyFields, got {cls!r}")
        if sum(field.bits for field in self.fields.values()) > _KEY_BITS:
            raise CompileError(f"the fields of {cls.__name__} take more than {_KEY_BITS} bits")
        self._is_valid = cls().is_valid if "is_valid" in members else None

    def check(self, choice: Any) -> dict[str, int]:
        """The choice, with its fields in their declared order."""
        if not isinstance(choice, dict) or choice.keys() != self.fields.keys():
            raise LaunchError(
                f"the tiling key must be a dict of exactly {', '.join(self.fields)}; got {choice!r}"
            )
        for name, field in self.fields.items():
            if not isinstance(choice[name], int) or choice[name] not in field.values:
                raise LaunchError(
                    f"the tiling key {name} must be one of {list(field.values)}, "
                    f"got {choice[name]!r}"
                )
        key = {name: int(choice[name]) for name in self.fields}
        if self._is_valid is not None and not self._is_valid(tuple(key.values())):
            raise LaunchError(f"is_valid refuses the tiling key {key}")
        return key
