"""Lets the host engine find a cached plan and run it, in far less time than Python takes.

`run_plan.cpp` in the engine reads the tuples below by position.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from pypto_ops._torch import EXTENSION_FILE, TensorGuards, _empty_strided_cpu
from pypto_ops.runtime.executor import CompiledPlan, LaunchStep
from pypto_ops.runtime.selection import CHOICE_GETTERS
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import span
from pypto_ops.targets.host.executable import HostExecutable

MISS = NotImplemented
_MAX_PER_SHAPE = 8
_PLAIN_TYPES = (Tensor, Parameter)
_SETTING_GETTERS = (*CHOICE_GETTERS, torch.get_num_threads, torch.is_grad_enabled)
_TORCH = ctypes.CDLL(EXTENSION_FILE)
_ADDRESSES = b"".join(
    [
        bytes(_TORCH.aoti_torch_get_storage_size),
        bytes(_TORCH.aoti_torch_get_storage_offset),
        bytes(ctypes.pointer(tally)),
    ]
)
_TABLE = (
    *(MISS, None, Tensor, list, tuple, float, _PLAIN_TYPES),
    *(operator.attrgetter("shape"), Tensor.data_ptr, "_cdata", _ADDRESSES, _SETTING_GETTERS),
)


class _Entry(NamedTuple):
    pattern: tuple[Any, ...]  # the arguments, with the class Tensor in place of each tensor
    guard: Callable[..., bool]  # whether tensors match in all but their data
    settings: tuple[Any, ...]
    header: bytes  # a Header, and then an Extent for each slot
    allocators: tuple[Callable[[], Tensor], ...]
    steps: tuple[tuple[bytes | None, Callable[..., None]], ...]
    result_type: type | None
    plan: CompiledPlan


class CallSite:
    """An index into the plan cache, of the calls that were made from one place.

    `run(*args)` gives the result of a call that is like one that was added, and otherwise `MISS`.
    The caller must rule out dispatch modes.
    """

    def __init__(self) -> None:
        self._entries: dict[torch.Size, tuple[_Entry, ...]] = {}  # by the first tensor's shape
        self._shapes: dict[CompiledPlan, torch.Size] = {}
        self.run: Callable[..., Any] = _miss

    def add(self, args: Sequence[Any], tensors: Sequence[Tensor], plan: CompiledPlan) -> bool:
        """Returns whether the engine can run this call."""
        if not tensors or not tensors[0].is_cpu:
            return False
        executables = [step.executable for step in plan.steps if type(step) is LaunchStep]
        hosts = [x for x in executables if isinstance(x, HostExecutable)]
        # Torch's guards turn down a tensor that is given twice.
        is_distinct = len(set(map(id, tensors))) == len(tensors)
        is_plain = all(type(x) in _PLAIN_TYPES for x in tensors)
        if not (hosts and len(hosts) == len(executables) and is_distinct and is_plain):
            return False
        if self.run is _miss:  # until now there may have been no engine
            self.run = hosts[0].plan_runner((self._entries, *_TABLE))
        shape = self._shapes[plan] = tensors[0].shape
        entries = (_entry(args, tensors, plan), *self._entries.get(shape, ()))
        self._entries[shape] = entries[:_MAX_PER_SHAPE]
        return True

    def remove(self, plan: CompiledPlan) -> None:
        if (shape := self._shapes.pop(plan, None)) is None:
            return
        if others := tuple(x for x in self._entries.pop(shape, ()) if x.plan is not plan):
            self._entries[shape] = others


def _entry(args: Sequence[Any], tensors: Sequence[Tensor], plan: CompiledPlan) -> _Entry:
    allocators = tuple(functools.partial(_empty_strided_cpu, *x) for x in plan.allocations)
    made = [torch.empty_strided(*x[:2], dtype=x.dtype, device="meta") for x in plan.allocations]
    header = [ctypes.addressof(plan.last_use), plan.reaches_storage, plan.output_count]
    header += (size for x in (*tensors, *made) for size in (x.element_size(), span(x)))
    return _Entry(
        tuple(_pattern(args)),
        TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        tuple(get() for get in _SETTING_GETTERS),
        struct.pack(f"{len(header)}q", *header),
        allocators,
        tuple(map(_native_step, plan.steps)),
        plan.result_type,
        plan,
    )


def _native_step(step: Any) -> tuple[bytes | None, Callable[..., None]]:
    """A launch with what raises its faults, or None with a step that is left to Python."""
    if type(step) is not LaunchStep:
        return None, step
    host: Any = step.executable
    places = {at: (x.slot, x.offset * x.layout.dtype.itemsize) for at, x in step.pointers.items()}
    return host.prepare(step.values, step.block_dim, places), host.raise_fault


def _pattern(args: Sequence[Any]) -> list[Any]:
    return [
        Tensor if isinstance(x, Tensor) else type(x)(_pattern(x)) if type(x) in (list, tuple) else x
        for x in args
    ]


def _miss(*args: Any) -> Any:
    return MISS
