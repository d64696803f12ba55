"""The one cache of compiled plans, which serves ops, whole graphs and users' launches."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.call_site import CallSite
from pypto_ops.runtime.executor import CompiledPlan
from pypto_ops.runtime.selection import target_on
from pypto_ops.runtime.tally import tally
from pypto_ops.targets.base import Target

_CPU = torch.device("cpu")


def call_key(
    callee: Hashable, args: Sequence[Any], tensors: list[Tensor], device: torch.device | None = None
) -> Hashable:
    """Equal for calls that differ only in their tensors' data. It appends those to `tensors`.

    With `device`, it is the key that the call would have if its tensors were there.
    """
    parts: list[Any] = [callee]
    _describe(args, parts, tensors, device and (device == _CPU or device))
    target = target_on(device or (tensors[0].device if tensors else _CPU))
    return (target, target.workers(CoreKind.CUBE), target.workers(CoreKind.VECTOR), *parts)


def _describe(args: Sequence[Any], parts: list[Any], tensors: list[Tensor], place: Any) -> None:
    for arg in args:
        kind = type(arg)
        if kind is int or kind is str or arg is None:
            parts.append(arg)
        elif kind is Tensor or isinstance(arg, Tensor):  # the first test is much quicker
            tensors.append(arg)
            kind = Tensor if kind is Parameter else kind
            parts += (kind, arg.shape, arg.stride(), arg.dtype, place or arg.is_cpu or arg.device)
        elif kind is list or kind is tuple:
            parts += (kind, len(arg))
            _describe(arg, parts, tensors, place)
        elif kind is float or isinstance(arg, numbers.Number):
            parts += (kind, repr(arg))  # -0.0 equals 0.0, True equals 1, and NaN equals nothing
        else:
            parts += (kind, arg)


class Watch(NamedTuple):
    """While one is set, every call is planned afresh and each of its launches is reported."""

    report: Callable[[Any, tuple[Any, ...]], None]  # takes a launcher and its arguments
    rehearsed: Target | None  # if there is one, calls are planned for it and nothing runs
    report_call: Callable[[Any, Sequence[Any]], None] | None = None  # an op's record and arguments


class PlanCache:
    """When it is full, the eighth of its plans that were used longest ago make room."""

    def __init__(self, capacity: int):
        self.capacity = capacity
        self.watch: Watch | None = None
        self._entries: dict[Hashable, tuple[CompiledPlan, set[CallSite]]] = {}

    def get(
        self, key: Hashable, site: CallSite | None, args: Sequence[Any], tensors: Sequence[Tensor]
    ) -> CompiledPlan | None:
        """After a hit, `site` finds the plan by itself, if the host engine can run it."""
        if (entry := self._entries.get(key)) is None:
            return None
        plan, sites = entry
        plan.last_use.value = tally.launches
        if plan.check:
            plan.check(tensors)
        if site and site.add(args, tensors, plan):
            sites.add(site)
        return plan

    def put(self, key: Hashable, plan: CompiledPlan) -> None:
        if self.watch:
            return
        if len(self._entries) >= self.capacity:
            by_age = sorted(self._entries.copy().items(), key=lambda x: x[1][0].last_use.value)
            self.evict([old for old, _ in by_age[: max(1, self.capacity // 8)]])
        plan.last_use.value = tally.launches
        self._entries[key] = plan, set()

    def clear(self) -> None:
        self.evict(list(self._entries))

    def evict(self, keys: list[Hashable]) -> None:
        for key in keys:
            if entry := self._entries.pop(key, None):  # another thread may have got there first
                for site in list(entry[1]):
                    site.remove(entry[0])

    @contextlib.contextmanager
    def watched(self, watch: Watch) -> Iterator[None]:
        outer, self.watch = self.watch, watch
        self.clear()
        try:
            yield
        finally:
            self.watch = outer


plans = PlanCache(capacity=4096)
