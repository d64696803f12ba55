"""Lets the host engine repeat a planned call by itself, in far less time than Python takes.

`csrc/host/shortcuts.cpp` reads the tuples below by position.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.nn import Parameter

from pypto_ops.runtime.tally import tally
from pypto_ops.targets.host.executable import PreparedLaunch

_MAX_SHAPES = 4096
_MAX_PER_SHAPE = 8
_PLAIN_TYPES = (Tensor, Parameter)
_STORAGE_GETTERS = b"".join(
    bytes(ctypes.CDLL(torch._C.__file__)[f"aoti_torch_get_storage_{name}"])
    for name in ("size", "offset")
)


class Route(NamedTuple):
    """What a call does. Its tensors are numbered: the inputs, and then those that it makes."""

    extents: bytes  # for each input, the size of an element and the bytes that it spans
    distances: tuple[tuple[int, int, int], ...]  # two inputs, and the bytes from one to the other
    allocators: tuple[Callable[[], Tensor], ...]
    steps: tuple[PreparedLaunch, ...]
    pick_result: Callable[..., Any] | None  # from those that it made, unless that is the first


class Shortcuts:
    """`run(*args)` gives the result of a call like one that was added, and otherwise None.

    Calls are alike if their arguments differ in tensors' data alone, and they agree in what each of
    `setting_getters` returns. Dispatch modes are for the caller to rule out.
    """

    def __init__(self, setting_getters: Sequence[Callable[[], Any]]):
        self._setting_getters = tuple(setting_getters)
        self._known: dict[Any, tuple[tuple[Any, ...], ...]] = {}  # by the first tensor's shape
        self.run: Callable[..., Any] = _nothing

    def add(self, args: Sequence[Any], tensors: Sequence[Tensor], route: Route) -> None:
        if len(set(map(id, tensors))) < len(tensors):
            return  # the guards turn down a tensor that is given twice
        if any(type(x) is float and x == 0 for x in args):
            return  # the other zero would pass for it
        if self.run is _nothing:  # until now there may have been no engine
            of_tensor = operator.attrgetter("shape"), Tensor.data_ptr, "_cdata", _STORAGE_GETTERS
            getters = *of_tensor, self._setting_getters
            table = (self._known, None, Tensor, list, _PLAIN_TYPES, *getters, tally.count_launch)
            self.run = route.steps[0].executable.shortcut_runner(table)
        if len(self._known) >= _MAX_SHAPES:
            self._known.clear()
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        settings = tuple(get() for get in self._setting_getters)
        new, shape = (tuple(_pattern(args)), guards.check, settings, *route), tensors[0].shape
        self._known[shape] = (new, *self._known.get(shape, ()))[:_MAX_PER_SHAPE]


def _pattern(args: Sequence[Any]) -> list[Any]:
    return [
        Tensor if isinstance(x, Tensor) else _pattern(x) if type(x) is list else x for x in args
    ]


def _nothing(*args: Any) -> None:
    return None
