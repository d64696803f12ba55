"""Remembers what an op launched, so that a call with the same shapes skips the planning.

Only the plan is kept. No tensor is, so nothing here can go stale when data changes.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from pypto_ops.errors import LaunchError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.selection import CHOICE_GETTERS, target_on
from pypto_ops.runtime.shortcuts import Route, Shortcuts
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import check_storage, is_abstract, is_on_npu, span
from pypto_ops.targets.ascend.device import has_private_format, in_base_format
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
    """Its tensors are numbered: the op's inputs, and then those that it makes, outputs first."""

    def __init__(self, inputs: list[Tensor], made: list[Tensor], result: Any):
        tensors = inputs + made
        self._pick_result = _result_picker(result)
        self._extents = [(x.element_size(), span(x)) for x in inputs]
        self._allocators = [_allocator(x) for x in made]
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
        # On the stand-in npu, a launch takes the path that a capture of its stream can see.
        if isinstance(executable, HostExecutable) and tensors[0].is_cpu:
            extents = {
                at: (number, max(span(tensors[number]), span(launch.values[at])))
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
        extents = b"".join(struct.pack("qq", *extent) for extent in self._extents)
        distances, allocators = tuple(self._distances), tuple(self._allocators)
        return Route(extents, distances, allocators, steps, self._pick_result)

    def run(self, tensors: list[Tensor]) -> Any:
        """Returns None, having done nothing, if these inputs are not stored as the first were."""
        for tensor, (element_size, size) in zip(tensors, self._extents, strict=True):
            if tensor.storage_offset() * element_size + size > tensor.untyped_storage().nbytes():
                return None
            if tensor.is_neg() or tensor._is_zerotensor():
                return None
        for i, j, distance in self._distances:
            if _address(tensors[j]) - _address(tensors[i]) != distance:
                return None
        count = len(tensors)
        for allocate in self._allocators:
            tensors.append(allocate())
        for step in self._steps:
            tally.launches += 1
            step(tensors)
        return self._pick_result(tensors[count:]) if self._pick_result else tensors[count]


@dataclass
class _Call:
    """What an op did."""

    launches: list[_Launch] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)
    may_repeat: bool = True


_recorded: ContextVar[_Call | None] = ContextVar("recorded", default=None)


def note_launch(executable: Executable, values: list[Any], block_dim: int) -> None:
    if call := _recorded.get():
        call.launches.append(_Launch(executable, values, block_dim))


def fp32_scratch(like: Tensor, *shape: int) -> Tensor:
    """A new tensor for the running op, which nothing but its kernels may read or write."""
    scratch = like.new_empty(shape, dtype=torch.float32)
    if call := _recorded.get():
        call.scratch.append(scratch)
    return scratch


def do_not_replay() -> None:
    """The running op is trying plans out, so its next call plans again."""
    if call := _recorded.get():
        call.may_repeat = False


def new_shortcuts() -> Shortcuts:
    return Shortcuts([*CHOICE_GETTERS, torch.get_num_threads, torch.is_grad_enabled, _recorded.get])


class Replayed:
    """Wraps an op whose outputs are new tensors that nothing but its kernels writes to.

    A call is planned afresh each time if its kernels see any tensor, such as a layout copy, that is
    not an input, an output or `fp32_scratch`.
    """

    def __init__(self, run: Callable[..., Any], schema: torch.FunctionSchema):
        self._run = run
        self._schema = schema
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
        # A shortcut sees neither an npu tensor's format nor its stream's limit on cores.
        if result is not None and plan and tensors[0].is_cpu and (route := plan.route()):
            shortcuts.add(args, tensors, route)
        return result

    def _run_and_plan(self, args: Sequence[Any]) -> Any:
        args = [self._readable(x, at) for at, x in enumerate(args)]
        if _recorded.get() is not None:
            return self._run(*args)  # the op that called this one records for both
        call = _Call()
        token = _recorded.set(call)
        try:
            result = self._run(*args)
        finally:
            _recorded.reset(token)
        tensors: list[Tensor] = []
        key = _key(args, tensors)
        if plan := _plan(call, tensors, result):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return result

    def _readable(self, value: Any, position: int) -> Any:
        """Checked here and not at the launch, as ATen may copy the tensor first and does not check.

        Compiled graphs call an op without the dispatcher, which would resolve a lazy negation.
        """
        if type(value) is list:
            return [self._readable(item, position) for item in value]
        if not isinstance(value, Tensor) or is_abstract(value):
            return value
        if value._is_zerotensor():
            return value.clone()
        try:
            check_storage(value)
        except LaunchError as error:
            op, name = self._schema.name.replace("::", "."), self._schema.arguments[position].name
            raise type(error)(f"{op}: argument {name}: {error}") from None
        value = in_base_format(value) if is_on_npu(value) else value
        return value.resolve_neg() if value.is_neg() else value


def _key(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    parts: list[Any] = []
    _describe(args, parts, tensors)
    target = target_on(tensors[0].device)
    if is_on_npu(tensors[0]):
        parts.append(target.workers(CoreKind.VECTOR))
        parts += (is_on_npu(x) and not is_abstract(x) and has_private_format(x) for x in tensors)
    return (target, target.workers(_CUBE), *parts)


def _describe(args: Sequence[Any], parts: list[Any], tensors: list[Tensor]) -> None:
    for arg in args:
        if type(arg) is list:
            parts.append(len(arg))
            _describe(arg, parts, tensors)
        elif type(arg) is Tensor or isinstance(arg, Tensor):  # the first test is much quicker
            tensors.append(arg)
            parts += (arg.shape, arg.stride(), arg.dtype, arg.is_cpu or arg.device)
        elif isinstance(arg, float | complex | bool):
            parts.append(repr(arg))  # -0.0 equals 0.0, True equals 1, and NaN equals nothing
        else:
            parts.append(arg)


def _plan(call: _Call, inputs: list[Tensor], result: Any) -> _Plan | None:
    outputs = [result] if isinstance(result, Tensor) else list(result)
    made = outputs + call.scratch
    tensors = inputs + made
    is_shared = any(_overlap(x, y) for i, x in enumerate(outputs) for y in inputs + outputs[:i])
    if is_shared or not (call.may_repeat and call.launches and all(x.numel() for x in inputs)):
        return None
    plan = _Plan(inputs, made, result)
    unwritten = {number for number, x in enumerate(outputs, len(inputs)) if x.numel()}
    numbers = {_address(x): number for number, x in enumerate(tensors)}
    for launch in call.launches:
        given = {at: _address(x) for at, x in enumerate(launch.values) if isinstance(x, Tensor)}
        if not numbers.keys() >= set(given.values()):
            return None
        sources = {at: numbers[address] for at, address in given.items()}
        plan.add(launch, sources, tensors)
        unwritten -= set(sources.values())
    return None if unwritten else plan


def _result_picker(result: Any) -> Callable[[Sequence[Tensor]], Any] | None:
    if isinstance(result, Tensor):
        return None
    container, count = type(result), len(result)
    return lambda made: container(made[:count])


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    if like.is_cpu:
        return functools.partial(_empty_strided_cpu, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=like.device)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return -span(b) < _address(b) - _address(a) < span(a)
