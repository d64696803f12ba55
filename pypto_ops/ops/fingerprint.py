"""A digest of Python functions that changes when they, or what they refer to, are edited."""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype)
_NOT_THE_USERS = {"torch", "numpy", "pypto_ops", *sys.stdlib_module_names} - {"__main__"}


def fingerprint(value: Any) -> str:
    """Follows globals, closures, defaults and the attributes of modules and classes.

    Other objects, tensors among them, count only by their class.
    """
    return hashlib.sha256("\0".join(_describe(value, (), {})).encode()).hexdigest()[:32]


def _describe(value: Any, names: Sequence[str], seen: dict[Any, Any]) -> Iterator[str]:
    """`names` are those used by the code that refers to `value`."""
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    elif (visit := (id(value), isinstance(value, ModuleType) and tuple(names))) not in seen:
        seen[visit] = value  # kept alive, so that its id is not given to another
        yield type(value).__qualname__
        if isinstance(value, FunctionType):
            names = _names_in(value.__code__)
        for part in _parts(value, names):
            yield from _describe(part, names, seen)


def _parts(value: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_consts, *value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, ModuleType):
        return _look_up(names, vars(value)) if _is_users(value.__name__) else [value.__name__]
    if isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__", "")):
        cells = map(_contents, value.__closure__ or ())
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [value.__code__, *defaults, *cells, *_look_up(names, value.__globals__)]
    if isinstance(value, type):
        return [value.__qualname__, *(_members(value) if _is_users(value.__module__) else ())]
    if callable(value) and (wrapped := getattr(value, "__wrapped__", None)):
        return [wrapped]
    return [getattr(value, "__name__", None) if callable(value) else None, type(value)]


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_THE_USERS


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return None


def _names_in(code: CodeType) -> list[str]:
    nested = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for names in nested for name in names)]


def _look_up(names: Sequence[str], namespace: dict[str, Any]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _members(cls: type) -> list[Any]:
    return [*cls.__bases__, *(x for name, x in vars(cls).items() if not name.startswith("__"))]
