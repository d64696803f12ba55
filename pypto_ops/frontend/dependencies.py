"""Detects when a global, closure or attribute that a kernel reads has changed.

A helper may run as plain Python, where the compiler cannot see what it reads. So this module
watches everything that the code mentions by name. Watching too much only costs a second
translation.
"""

from __future__ import annotations

import array
import contextlib
import dis
import enum
import functools
import itertools
import operator
import pickle
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

_LIBRARIES = ("torch", "numpy", "pypto_ops", "pypto_pro", "pypto")
_NOT_THE_USERS = {*_LIBRARIES, *sys.stdlib_module_names} - {"__main__"}
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_MAX_COMPARED_ELEMENTS = 1024
_ABSENT = object()
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_MODULE_LISTS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")  # where `Module.__getattr__` looks
_LAYOUT = ("shape", "size", "ndim", "dtype")
# The attributes through which each kind of wrapper reaches what it wraps.
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _NOT_THE_USERS


def is_same(a: Any, b: Any) -> bool:
    """Whether two values are interchangeable. `==` would take 1 for 1.0, and 0.0 for -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float | complex | np.generic):
        return repr(a) == repr(b)
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, _PLAIN) and a == b


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return _ABSENT


class Dependencies:
    """A snapshot of the globals, closures, attributes and containers that some values lead to."""

    def __init__(self, roots: Iterable[Any]):
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self.attributes: list[tuple[str, Any]] = []  # the instances' attributes, with their values
        self._pending = list(roots)
        self._names = {"__wrapped__"}  # the attribute names that the visited code mentions
        # Each object that has attributes, with the names that have been looked up on it.
        self._holders: list[tuple[Any, set[str]]] = []
        self._seen: dict[Any, Any] = {}
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for holder, done in self._holders:
                self._watch_attributes(holder, self._names - done)
                done |= self._names

    def have_changed(self) -> bool:
        for read, value in self._watched:
            if (now := read()) is not value and not is_same(now, value):
                return True
        return False

    def _watch(self, read: Callable[..., Any], *args: Any) -> None:
        value = read(*args)
        self._watched.append((functools.partial(read, *args), value))
        self._pending.append(value)

    def _visit(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen[id(value)] = value  # kept alive, so that its id is not given to another
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, (*_MAPPINGS, list, UserList, set, deque)):
            self._pending += _items(value)
            self._watch(_has_same_items, value, _items(value))
        elif isinstance(value, np.ndarray | torch.Tensor | bytearray | array.array):
            self._watch(_array_state, value)
        elif isinstance(value, _MODULE_LISTS):
            self._pending.append(value._modules)
        elif type(value) in _WRAPPED:
            self._pending += (getattr(value, name) for name in _WRAPPED[type(value)])
        self._visit_holder(value)

    def _visit_function(self, function: FunctionType) -> None:
        if not is_users(function.__globals__.get("__name__")):
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch(getattr, function, name)
        for cell in function.__closure__ or ():
            self._watch(cell_contents, cell)
        reads: set[tuple[str, str]] = set()
        read_whole = set()
        for code in nested_code(function.__code__):
            self._names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
            steps = list(dis.get_instructions(code))
            reads |= {(x.opname, x.argval) for x in steps if x.opcode in dis.hasname}
            pairs = (pair for pair in itertools.pairwise(steps) if pair[0].opname == "LOAD_GLOBAL")
            read_whole |= {x.argval for x, y in pairs if not _asks_for_layout(y)}
        for operation, name in sorted(reads):
            is_array = isinstance(function.__globals__.get(name), np.ndarray)
            if operation == "LOAD_GLOBAL" and is_array and name not in read_whole:
                # An array has no version, so each launch would have to compare all its elements.
                self._watch(_layout, function.__globals__, name)
            elif operation == "LOAD_GLOBAL":
                self._watch_item(function.__globals__, name)
            elif operation == "IMPORT_NAME":
                self._watch_item(sys.modules, name)

    def _watch_item(self, namespace: Mapping[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._seen:
            self._seen[id(namespace), name] = namespace
            self._watch(namespace.get, name, _ABSENT)

    def _visit_holder(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            holders = [value] if is_users(value.__name__) else []
        elif isinstance(value, type):
            holders = self._visit_classes(value, ())
        else:
            classes = self._visit_classes(type(value), _CONSTRUCTORS)
            has_state = classes or (_namespace(value) and not _is_ours(value))
            holders = [value, *classes] if has_state or "__wrapped__" in _namespace(value) else []
        for holder in holders:
            self._holders.append((holder, set()))
            self._watch(len, _namespace(holder))  # a new attribute can hide a default

    def _visit_classes(self, cls: type, skipped: tuple[str, ...]) -> list[Any]:
        """Also visits special methods, which run unnamed. `skipped` lists those that cannot run."""
        classes = [base for base in cls.__mro__ if is_users(base.__module__)]
        for base in classes:
            for name, member in vars(base).items():
                if name.startswith("__") and name not in skipped and callable(member):
                    self._pending.append(member)
        return classes

    def _watch_attributes(self, holder: Any, names: set[str]) -> None:
        namespace = _namespace(holder)
        places = [namespace]
        if isinstance(holder, torch.nn.Module):
            places += (namespace.get(name, {}) for name in _MODULE_MEMBERS)
        if "getattr" in names:  # the code can compute any attribute's name
            names = names | {x for place in places for x in place if not x.startswith("_")}
        for name in sorted(names):
            if place := next((place for place in places if name in place), None):
                self._watch_item(place, name)
                value = place[name]
            elif isinstance(getattr(type(holder), name, None), MemberDescriptorType):  # a slot
                self._watch(getattr, holder, name, _ABSENT)
                value = getattr(holder, name, None)
            else:
                continue
            if not isinstance(holder, type | ModuleType):
                self.attributes.append((name, value))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _is_ours(value: Any) -> bool:
    """The language's own functions, dtypes and tile types do not change."""
    owner = value if isinstance(value, FunctionType) else type(value)
    return isinstance(value, enum.Enum) or (owner.__module__ or "").startswith("pypto_ops.")


def _namespace(holder: Any) -> Mapping[str, Any]:
    with contextlib.suppress(AttributeError):
        return (
            vars(holder)
            if isinstance(holder, type)
            else object.__getattribute__(holder, "__dict__")
        )
    return {}


def _asks_for_layout(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_ATTR" and step.argval in _LAYOUT


def _layout(namespace: Mapping[str, Any], name: str) -> str:
    return repr([getattr(namespace.get(name), attribute, None) for attribute in _LAYOUT])


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, _MAPPINGS) else (*container,)


def _has_same_items(container: Any, items: tuple[Any, ...]) -> bool:
    now = _items(container)
    return len(now) == len(items) and (all(map(operator.is_, now, items)) or is_same(now, items))


def _array_state(value: Any) -> tuple[Any, ...]:
    """A value that changes when an array does. For a large tensor, it uses the version counter."""
    if not isinstance(value, torch.Tensor):
        value = np.asarray(value)
        return value.shape, value.dtype.str, value.tobytes()
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    if is_plain and value.numel() <= _MAX_COMPARED_ELEMENTS:
        return tuple(value.shape), value.dtype, pickle.dumps(value.tolist())
    return tuple(value.shape), value.dtype, None if value.is_inference() else value._version
