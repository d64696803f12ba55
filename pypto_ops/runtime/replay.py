"""Remembers what an op launched, so that a call with the same shapes skips the planning.

Only the plan is kept. No tensor is, so nothing here can go stale when data changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.selection import target_for
from pypto_ops.runtime.tally import tally
from pypto_ops.targets.base import Executable

_MAX_PLANS = 4096


@dataclass(frozen=True)
class _Launch:
    executable: Executable
    values: list[Any]
    block_dim: int
    sources: Sequence[tuple[int, int]] = ()  # (position in values, index among the op's tensors)


@dataclass(frozen=True)
class _Plan:
    launches: list[_Launch]
    outputs: list[Callable[[], Tensor]]
    container: type | None  # of the outputs, unless there is just a tensor

    def run(self, tensors: list[Tensor]) -> Any:
        outputs = [allocate() for allocate in self.outputs]
        tensors += outputs
        for launch in self.launches:
            values = launch.values.copy()
            for position, index in launch.sources:
                values[position] = tensors[index]
            tally.launches += 1
            launch.executable.launch(values, launch.block_dim, None)
        return self.container(outputs) if self.container else outputs[0]


# None among the launches marks a call that must not be replayed.
_recorded: ContextVar[list[_Launch | None] | None] = ContextVar("recorded", default=None)


def note_launch(executable: Executable, values: list[Any], block_dim: int) -> None:
    if (launches := _recorded.get()) is not None:
        launches.append(_Launch(executable, values, block_dim))


def do_not_replay() -> None:
    """The running op is trying plans out, so its next call plans again."""
    if (launches := _recorded.get()) is not None:
        launches.append(None)


def replayed(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an op whose outputs are new tensors that nothing but its kernels writes to.

    A call whose kernels see any other tensor, such as a layout copy, is planned afresh each time.
    """
    plans: dict[tuple[Any, ...], _Plan] = {}

    @functools.wraps(run)
    def call(*args: Any) -> Any:
        if _recorded.get() is not None:
            return run(*args)  # the op that called this one records for both
        tensors: list[Tensor] = []
        signature = _describe(args, tensors)
        target = target_for(tensors[0].device.type)
        key = (target, target.workers(CoreKind.CUBE), signature)
        if plan := plans.get(key):
            return plan.run(tensors)

        launches: list[_Launch | None] = []
        token = _recorded.set(launches)
        try:
            result = run(*args)
        finally:
            _recorded.reset(token)
        if plan := _plan(launches, tensors, result):
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[key] = plan
        return result

    return call


def _describe(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
            parts += (arg.shape, arg.stride(), arg.dtype, arg.device)
        else:
            parts.append(_describe(arg, tensors) if type(arg) is list else arg)
    return tuple(parts)


def _plan(launches: list[_Launch | None], inputs: list[Tensor], result: Any) -> _Plan | None:
    outputs = [result] if isinstance(result, Tensor) else list(result)
    tensors = inputs + outputs
    steps, seen = [], set()
    for launch in launches:
        if launch is None:
            return None
        values, sources = list(launch.values), []
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                index = _origin(value, tensors)
                if index is None:
                    return None
                values[position] = None
                sources.append((position, index))
                seen.add(index)
        steps.append(_Launch(launch.executable, values, launch.block_dim, sources))
    if not seen.issuperset(range(len(inputs), len(tensors))):
        return None
    allocators: list[Callable[[], Tensor]] = [
        functools.partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        for x in outputs
    ]
    return _Plan(steps, allocators, None if isinstance(result, Tensor) else type(result))


def _origin(view: Tensor, tensors: list[Tensor]) -> int | None:
    """The one tensor that `view` must have come from, if the two start at one address."""
    storage = view.untyped_storage().data_ptr()
    found = [i for i, x in enumerate(tensors) if x.untyped_storage().data_ptr() == storage]
    if len(found) > 1:
        found = [i for i in found if tensors[i] is view]
    return found[0] if len(found) == 1 and tensors[found[0]].data_ptr() == view.data_ptr() else None
