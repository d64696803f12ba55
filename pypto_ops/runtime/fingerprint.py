"""A digest of Python functions that changes when they, or what they refer to, are edited."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from pypto_ops._torch import _disable_current_modes
from pypto_ops.frontend.dependencies import Dependencies, cell_contents, is_users, nested_code

_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, np.generic)
_TENSORS = (torch.Tensor, torch.nn.Parameter)


def fingerprint(value: Any) -> str:
    """Follows globals, closures, defaults, tensors, and the attributes that the code mentions."""
    with _disable_current_modes():  # a real tensor is read while PyTorch traces
        parts = _describe([value, Dependencies([value]).attributes], (), {})
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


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
            names = [name for code in nested_code(value.__code__) for name in code.co_names]
        for part in _parts(value, names):
            yield from _describe(part, names, seen)


def _parts(value: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).digest()]
    if type(value) in _TENSORS and value.layout is torch.strided and not value.is_meta:
        value = value.detach().dequantize() if value.is_quantized else value.detach()
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value).view(-1)
        return [tuple(value.shape), value.dtype, flat.view(torch.uint8).numpy()]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_consts, *value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, ModuleType):
        return _look_up(names, vars(value)) if is_users(value.__name__) else [value.__name__]
    if isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__", "")):
        cells = map(cell_contents, value.__closure__ or ())
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [value.__code__, *defaults, *cells, *_look_up(names, value.__globals__)]
    if isinstance(value, type):
        return [value.__qualname__, *(_members(value) if is_users(value.__module__) else ())]
    if callable(value) and (wrapped := getattr(value, "__wrapped__", None)):
        return [wrapped]
    return [getattr(value, "__name__", None) if callable(value) else None, type(value)]


def _look_up(names: Sequence[str], namespace: dict[str, Any]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _members(cls: type) -> list[Any]:
    return [*cls.__bases__, *(x for name, x in vars(cls).items() if not name.startswith("__"))]
