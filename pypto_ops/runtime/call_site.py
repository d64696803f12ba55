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
    shape: torch.Size  # of the first tensor


class CallSite:
    """An index into the plan cache, of the calls that were made from one place.

    `run(*args)` gives the result of a call that is like one that was added, and otherwise `MISS`.
    The caller must rule out dispatch modes.
    """

    def __init__(self) -> None:
        self._entries: dict[torch.Size, tuple[_Entry, ...]] = {}  # by the first tensor's shape
        self._newest: dict[CompiledPlan, _Entry] = {}  # even if it has lost its place above
        self.run: Callable[..., Any] = _miss

    def add(self, args: Sequence[Any], tensors: Sequence[Tensor], plan: CompiledPlan) -> bool:
        """Returns whether the engine can run this call."""
        entry = self._newest.get(plan)
        if not (entry and entry.settings == _settings() and entry.guard(*tensors)):
            if not (host := _host_that_runs(tensors, plan)):
                return False
            if self.run is _miss:  # until now there may have been no engine
                self.run = host.plan_runner((self._entries, *_TABLE))
            entry = self._newest[plan] = _entry(args, tensors, plan)
        others = [x for x in self._entries.get(entry.shape, ()) if x is not entry]
        self._entries[entry.shape] = (entry, *others[: _MAX_PER_SHAPE - 1])
        return True

    def remove(self, plan: CompiledPlan) -> None:
        if (entry := self._newest.pop(plan, None)) is None:
            return
        if others := tuple(x for x in self._entries.pop(entry.shape, ()) if x.plan is not plan):
            self._entries[entry.shape] = others


def _host_that_runs(tensors: Sequence[Tensor], plan: CompiledPlan) -> HostExecutable | None:
    """One of the plan's kernels, if the engine can run them all on these tensors."""
    if not tensors or not tensors[0].is_cpu:
        return None
    executables = [step.executable for step in plan.steps if type(step) is LaunchStep]
    hosts = [x for x in executables if isinstance(x, HostExecutable)]
    is_plain = all(type(x) in _PLAIN_TYPES for x in tensors)
    is_native = hosts and len(hosts) == len(executables) and is_plain
    return hosts[0] if is_native else None


def _settings() -> tuple[Any, ...]:
    return tuple(get() for get in _SETTING_GETTERS)


def _entry(args: Sequence[Any], tensors: Sequence[Tensor], plan: CompiledPlan) -> _Entry:
    allocators = tuple(functools.partial(_empty_strided_cpu, *x) for x in plan.allocations)
    made = [torch.empty_strided(*x[:2], dtype=x.dtype, device="meta") for x in plan.allocations]
    header = [ctypes.addressof(plan.last_use), plan.reaches_storage, plan.output_count]
    header += (size for x in (*tensors, *made) for size in (x.element_size(), span(x)))
    return _Entry(
        tuple(_pattern(args)),
        _guard(*tensors),
        _settings(),
        struct.pack(f"{len(header)}q", *header),
        allocators,
        tuple(map(_native_step, plan.steps)),
        plan.result_type,
        plan,
        tensors[0].shape,
    )


def _guard(*tensors: Tensor) -> Callable[..., bool]:
    if len(set(map(id, tensors))) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # One of torch's guards turns down a tensor that is given twice, so each gets its own.
    guards = [_guard(x) for x in tensors]
    return lambda *given: all(guard(x) for guard, x in zip(guards, given, strict=True))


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
