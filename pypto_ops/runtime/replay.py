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
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.selection import CHOICE_GETTERS, target_on
from pypto_ops.runtime.shortcuts import Route, Shortcuts
from pypto_ops.runtime.tally import tally
from pypto_ops.targets.base import Executable
from pypto_ops.targets.host.executable import HostExecutable, PreparedLaunch

_MAX_PLANS = 4096
_CUBE = CoreKind.CUBE
_address = Tensor.data_ptr


@dataclass(frozen=True)
class _Launch:
    executable: Executable
    values: list[Any]
    block_dim: int


class _Plan:
    """Its tensors are numbered: the op's inputs, and then its outputs."""

    def __init__(self, tensors: list[Tensor], result: Any):
        outputs = [result] if isinstance(result, Tensor) else result
        self._container = None if isinstance(result, Tensor) else type(result)
        self._allocators = [_allocator(x) for x in outputs]
        self._steps: list[Callable[[list[Tensor]], None]] = []
        self._on_host: list[PreparedLaunch] = []
        # Where inputs shared their memory, it is not known which of them a kernel was given.
        self._distances = [
            (i, j, _address(tensors[j]) - _address(tensors[i]))
            for j in range(len(tensors))
            for i in range(j)
            if _overlap(tensors[i], tensors[j])
        ]

    def add(self, launch: _Launch, sources: dict[int, int], tensors: list[Tensor]) -> None:
        """`sources` gives the number of the tensor at each position in the launch's values."""
        executable, block_dim = launch.executable, launch.block_dim
        values = [None if at in sources else value for at, value in enumerate(launch.values)]
        if isinstance(executable, HostExecutable):
            extents = {
                at: (number, max(_span(tensors[number]), _span(launch.values[at])))
                for at, number in sources.items()
            }
            self._on_host.append(executable.prepare(values, block_dim, extents))
            self._steps.append(self._on_host[-1].run)
            return

        def step(given: list[Tensor]) -> None:
            filled = values.copy()
            for at, number in sources.items():
                filled[at] = given[number]
            executable.launch(filled, block_dim, None)

        self._steps.append(step)

    def route(self) -> Route | None:
        """For a plan whose launches the host engine can make by itself."""
        steps = tuple(self._on_host)
        if len(steps) < len(self._steps):
            return None
        return Route(tuple(self._distances), tuple(self._allocators), steps, self._container)

    def run(self, tensors: list[Tensor]) -> Any:
        """Returns None, having done nothing, if these inputs are not aliased as the first were."""
        for i, j, distance in self._distances:
            if _address(tensors[j]) - _address(tensors[i]) != distance:
                return None
        count = len(tensors)
        for allocate in self._allocators:
            tensors.append(allocate())
        for step in self._steps:
            tally.launches += 1
            step(tensors)
        return self._container(tensors[count:]) if self._container else tensors[count]


# None among the launches marks a call that must not be replayed.
_recorded: ContextVar[list[_Launch | None] | None] = ContextVar("recorded", default=None)


def note_launch(executable: Executable, values: list[Any], block_dim: int) -> None:
    if (launches := _recorded.get()) is not None:
        launches.append(_Launch(executable, values, block_dim))


def do_not_replay() -> None:
    """The running op is trying plans out, so its next call plans again."""
    if (launches := _recorded.get()) is not None:
        launches.append(None)


def new_shortcuts() -> Shortcuts:
    return Shortcuts([*CHOICE_GETTERS, torch.get_num_threads, torch.is_grad_enabled, _recorded.get])


class Replayed:
    """Wraps an op whose outputs are new tensors that nothing but its kernels writes to.

    A call whose kernels see any other tensor, such as a layout copy, is planned afresh each time.
    """

    def __init__(self, run: Callable[..., Any]):
        self._run = run
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def entry(self) -> Callable[..., Any]:
        """The op as a function, with shortcuts of its own."""
        shortcuts = new_shortcuts()

        def call(*args: Any) -> Any:
            result = shortcuts.run(*args)
            if result is None:
                result = self.replay(args, shortcuts)
            return self._run_and_plan(args) if result is None else result

        return call

    def replay(self, args: Sequence[Any], shortcuts: Shortcuts) -> Any:
        """The result, or None if there is no plan for these arguments."""
        if _recorded.get() is not None:
            return None
        tensors: list[Tensor] = []
        plan = self._plans.get(_key(args, tensors))
        result = plan.run(tensors.copy()) if plan else None
        if result is not None and plan and (route := plan.route()):
            shortcuts.add(args, tensors, route)
        return result

    def _run_and_plan(self, args: Sequence[Any]) -> Any:
        if _recorded.get() is not None:
            return self._run(*args)  # the op that called this one records for both
        launches: list[_Launch | None] = []
        token = _recorded.set(launches)
        try:
            result = self._run(*args)
        finally:
            _recorded.reset(token)
        tensors: list[Tensor] = []
        key = _key(args, tensors)
        if plan := _plan(launches, tensors, result):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return result


def _key(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    parts: list[Any] = []
    _describe(args, parts, tensors)
    target = target_on(tensors[0].device)
    return (target, target.workers(_CUBE), *parts)


def _describe(args: Sequence[Any], parts: list[Any], tensors: list[Tensor]) -> None:
    for arg in args:
        if type(arg) is list:
            parts.append(len(arg))
            _describe(arg, parts, tensors)
        elif type(arg) is Tensor or isinstance(arg, Tensor):  # the first test is much quicker
            tensors.append(arg)
            parts += (arg.shape, arg.stride(), arg.dtype, arg.is_cpu or arg.device)
        else:
            parts.append(arg)


def _plan(launches: list[_Launch | None], inputs: list[Tensor], result: Any) -> _Plan | None:
    outputs = [result] if isinstance(result, Tensor) else list(result)
    tensors = inputs + outputs
    is_shared = any(_overlap(x, y) for i, x in enumerate(outputs) for y in inputs + outputs[:i])
    if is_shared or any(x.numel() == 0 for x in tensors):
        return None
    plan, unwritten = _Plan(tensors, result), set(range(len(inputs), len(tensors)))
    numbers = {_address(x): number for number, x in enumerate(tensors)}
    for launch in launches:
        if launch is None:
            return None
        given = {at: _address(x) for at, x in enumerate(launch.values) if isinstance(x, Tensor)}
        if not numbers.keys() >= set(given.values()):
            return None
        sources = {at: numbers[address] for at, address in given.items()}
        plan.add(launch, sources, tensors)
        unwritten -= set(sources.values())
    return None if unwritten else plan


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    if like.is_cpu:
        return functools.partial(_empty_strided_cpu, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=like.device)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return -_span(b) < _address(b) - _address(a) < _span(a)


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
