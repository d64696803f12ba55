"""Gives one module another `forward`, and leaves its class and every other module alone.

The module gets a subclass with the same name, and a *mixin* in front. Its parameters, hooks and
`isinstance` checks stay as they were, and the mixin falls back on `super().forward`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from pypto_ops.patching.report import Left


class Mixin:
    """The base of every mixin."""

    _pypto_bases: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle could not find the subclass by its name."""
        return _new, self._pypto_bases, vars(self)


def _new(mixin: type, base: type) -> Any:
    return object.__new__(_subclass(mixin, base))


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    members = {"__module__": base.__module__, "_pypto_bases": (mixin, base)}
    return type(base.__name__, (mixin, base), members)


def add_mixin(module: nn.Module, mixin: type) -> None:
    if isinstance(module, mixin):
        return
    repoint = _finder_of_forward(module)
    module.__class__ = _subclass(mixin, type(module))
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


def original_class(module: nn.Module) -> type[nn.Module]:
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, Mixin))


def original_forward(module: nn.Module) -> Any:
    """The function as it was written, without its decorators."""
    return inspect.unwrap(original_class(module).forward)
