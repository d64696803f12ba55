"""Gives one module another `forward`, and leaves its class and every other module alone.

The module gets a subclass with the same name, and a *mixin* in front. Its parameters, hooks and
`isinstance` checks stay as they were, and the mixin falls back on `super().forward`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from pypto_ops.patching.report import Left


class Mixin:
    """The base of every mixin."""

    @classmethod
    def forward_over(cls: Any, theirs: Any) -> Any:
        """It keeps their signature, from which a `Trainer` learns what the module takes."""
        return functools.update_wrapper(_copy(cls.forward), theirs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """Pickle could not find the subclass by its name."""
        return _new, _unstacked(type(self)), self.__getstate__()


class WithGlobals(Mixin):
    """Runs the module's own forward, with other values for some names of its file."""

    changed_globals: Callable[[Any], dict[str, Any]]  # from the forward as it was written

    @classmethod
    def forward_over(cls, theirs: Any) -> Any:
        return _with_globals(theirs, cls.changed_globals(inspect.unwrap(theirs)))


def _copy(function: Any, scope: Any = None, cells: Any = None) -> Any:
    scope, cells = scope or function.__globals__, cells or function.__closure__
    result = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    result.__kwdefaults__, result.__annotations__ = (
        function.__kwdefaults__,
        function.__annotations__,
    )
    vars(result).update(vars(function))
    return result


def _with_globals(function: Any, changes: dict[str, Any]) -> Any:
    """A copy of the function, inside copies of its decorators."""
    if not (inner := getattr(function, "__wrapped__", None)):
        # With the module's name, Dynamo would guard on the module's own globals.
        scope = {name: x for name, x in function.__globals__.items() if name != "__name__"}
        return _copy(function, scope | changes)
    cells, copied = function.__closure__ or (), _with_globals(inner, changes)
    if not any(cell.cell_contents is inner for cell in cells):
        raise Left("its forward has a wrapper that cannot be copied")
    cells = tuple(CellType(copied) if x.cell_contents is inner else x for x in cells)
    result = _copy(function, cells=cells)
    result.__wrapped__ = copied
    return result


def _subclass(mixin: Any, base: Any) -> type:
    """A model's file may be changed at run time, and a subclass holds the names that it saw."""
    written = inspect.unwrap(base.forward)
    seen = tuple(id(written.__globals__.get(name)) for name in written.__code__.co_names)
    return _cached_subclass(mixin, base, base.forward, seen)


@functools.cache
def _cached_subclass(mixin: Any, base: type, forward: Any, seen: tuple[int, ...]) -> type:
    members = {"forward": mixin.forward_over(forward), "_pypto_bases": (mixin, base)}
    return type(base.__name__, (mixin, base), members | {"__module__": base.__module__})


def _unstacked(cls: Any) -> tuple[type, ...]:
    """The class under the mixins, and then those in the order in which they were added."""
    if "_pypto_bases" not in vars(cls):
        return (cls,)
    mixin, base = cls._pypto_bases
    return *_unstacked(base), mixin


def _new(cls: type, *mixins: type) -> Any:
    for mixin in mixins:
        cls = _subclass(mixin, cls)
    return object.__new__(cls)


def add_mixin(module: nn.Module, mixin: type) -> None:
    """Any `WithGlobals` must come before the others."""
    if parametrize.is_parametrized(module):
        raise Left("it has parametrizations, which depend on its class")
    if not isinstance(module, mixin):
        _set_class(module, _subclass(mixin, type(module)))


def remove_mixins(module: nn.Module) -> None:
    """Those under another subclass, such as FSDP's, stay. They do nothing without a finding."""
    for name in ("_pypto_norm", "_pypto_wiring"):
        vars(module).pop(name, None)
    if "_pypto_bases" in vars(type(module)):
        _set_class(module, _unstacked(type(module))[0])


def _set_class(module: nn.Module, cls: Any) -> None:
    repoint = _finder_of_forward(module)
    module.__class__ = cls
    repoint(MethodType(cls.forward, module))


def _finder_of_forward(module: nn.Module) -> Callable[[Any], None]:
    """Tensor parallelism and accelerate wrap a module's forward, and keep the old one to call."""
    if "forward" not in vars(module):
        return lambda new: None
    old = MethodType(type(module).forward, module)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value == old:
            return functools.partial(setattr, module, name)
    for cell in getattr(module.forward, "__closure__", None) or ():
        if isinstance(cell.cell_contents, MethodType) and cell.cell_contents == old:
            return functools.partial(setattr, cell, "cell_contents")
    raise Left("something else has replaced its forward")


def original_class(module: nn.Module) -> Any:
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, Mixin))


def original_forward(module: nn.Module) -> Any:
    """The function as it was written, without its decorators."""
    return inspect.unwrap(original_class(module).forward)
