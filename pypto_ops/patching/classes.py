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

from pypto_ops.patching.report import Left


class Mixin:
    """The base of every mixin."""

    _pypto_bases: tuple[Any, Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle could not find the subclass by its name."""
        mixins: list[type] = []
        base = type(self)
        while "_pypto_bases" in vars(base):
            mixin, base = base._pypto_bases
            mixins.insert(0, mixin)
        return _new, (base, *mixins), vars(self)


class WithGlobals(Mixin):
    """Runs the module's own forward, with other values for some names of its file.

    These mixins must come before any that has a forward of its own.
    """

    changed_globals: Callable[[Any], dict[str, Any]]  # from the forward as it was written

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_pypto_bases" in vars(cls):
            forward = cls._pypto_bases[1].forward
            changes = cls.changed_globals(inspect.unwrap(forward))
            cls.forward = _with_globals(forward, changes)  # type: ignore[attr-defined]


def _with_globals(function: Any, changes: dict[str, Any]) -> Any:
    """A copy of the function, inside copies of its decorators."""
    scope, cells, members = function.__globals__, function.__closure__ or (), vars(function).copy()
    if inner := members.get("__wrapped__"):
        if not any(cell.cell_contents is inner for cell in cells):
            raise Left("its forward has a decorator that cannot be copied")
        copied = members["__wrapped__"] = _with_globals(inner, changes)
        cells = tuple(CellType(copied) if x.cell_contents is inner else x for x in cells)
    else:
        # With the module's name, Dynamo would guard on the module's own globals.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | changes
    result = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(members)
    return result


def _new(cls: type, *mixins: type) -> Any:
    for mixin in mixins:
        cls = _subclass(mixin, cls)
    return object.__new__(cls)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    members = {"__module__": base.__module__, "_pypto_bases": (mixin, base)}
    return type(base.__name__, (mixin, base), members)


def add_mixin(module: nn.Module, mixin: type) -> None:
    if isinstance(module, mixin):
        return
    repoint = _finder_of_forward(module)
    cls: type = type(module)
    module.__class__ = _subclass(mixin, cls)
    repoint(MethodType(type(module).forward, module))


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
