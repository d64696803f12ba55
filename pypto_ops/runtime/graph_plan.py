"""Joins the compiled plans of many calls into one, whose launches cost the host little.

As an op's plan is, it is written in meta tensors. When it runs it makes no views: the arguments of
each launch are already packed, and only their addresses are filled in.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pypto_ops.runtime.executor import (
    CompiledPlan,
    CopyStep,
    FillStep,
    LaunchStep,
    Layout,
    VersionStep,
    View,
)
from pypto_ops.runtime.memory_plan import Buffer, aligned, plan_arena, stage_starts
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import span
from pypto_ops.targets.ascend.device import npu, torch_npu
from pypto_ops.targets.base import PackedValues, Place, Target

_META = torch.device("meta")
_WORD = 8
Step = LaunchStep | CopyStep | FillStep


class GraphPlan:
    def __init__(self, target: Target, device: torch.device, inputs: Sequence[Tensor]):
        self._target, self._device = target, device
        self._steps: list[Step] = []
        self._tensors: list[Tensor] = []  # by slot
        self._slots: dict[torch.UntypedStorage, int] = {}
        self._written: set[int] = set()
        self.inputs = [self.empty(Layout.of(x)) for x in inputs]

    def empty(self, layout: Layout) -> Tensor:
        return self.add(layout.empty(_META))

    def add(self, tensor: Tensor) -> Tensor:
        """Gives a slot to a new meta tensor."""
        self._slots[tensor.untyped_storage()] = len(self._tensors)
        self._tensors.append(tensor)
        return tensor

    def slot_of(self, tensor: Tensor) -> int:
        return self._slots[tensor.untyped_storage()]

    def clone(self, tensor: Tensor) -> Tensor:
        copy = self.add(torch.empty_like(tensor))
        self._steps.append(CopyStep(self._view(copy), self._view(tensor)))
        return copy

    def call(self, plan: CompiledPlan, inputs: Sequence[Tensor]) -> Any:
        """Adds the steps of an op's plan, and returns its results."""
        made = [self.empty(layout) for layout in plan.allocations]
        views = [self._view(x) for x in (*inputs, *made)]

        def moved(view: View) -> View:
            return View(views[view.slot].slot, views[view.slot].offset + view.offset, view.layout)

        for step in plan.steps:
            if isinstance(step, LaunchStep):
                # As when the op runs alone, a kernel gets the whole tensor if it starts there.
                pointers = {
                    at: moved(x) if x.offset else views[x.slot] for at, x in step.pointers.items()
                }
                terms, blocks = step.npu_terms, step.block_dim
                blocks = terms.block_dim(blocks, None) if terms else blocks
                self._steps.append(LaunchStep(step.executable, blocks, step.values, pointers, None))
            elif isinstance(step, CopyStep):
                self._steps.append(CopyStep(moved(step.target), moved(step.source)))
            elif isinstance(step, FillStep):
                self._steps.append(FillStep(moved(step.target), step.value))
            else:
                assert isinstance(step, VersionStep)
                self._written.update(views[slot].slot for slot in step.slots)
        return plan.results(made)

    def _view(self, tensor: Tensor) -> View:
        return View(self.slot_of(tensor), int(tensor.storage_offset()), Layout.of(tensor))

    def compile(self, results: Sequence[Any], kept: Collection[int]) -> CompiledGraph:
        """Each result is a number or a slot's whole tensor.

        `kept` has the slots of the inputs that outlive the call. The others are freed on the way.
        """
        count, sizes = len(self.inputs), [span(x) for x in self._tensors]
        returned = {i: self.slot_of(x) for i, x in enumerate(results) if isinstance(x, Tensor)}
        lifetimes = self._lifetimes(returned.values())
        buffers = [Buffer(slot, aligned(sizes[slot]), *x) for slot, x in lifetimes.items()]
        made = [x for x in buffers if x.slot >= count]
        end = len(self._steps)
        arena = plan_arena([x for x in made if x.last < end], [x for x in made if x.last == end])
        separate = [x for x in made if x.slot not in arena.offsets]
        freed = [x for x in buffers if x.slot < count and x.slot not in kept]

        arena_slot = len(sizes)

        def place_of(view: View) -> Place | None:
            if 0 in view.layout.shape:
                return None
            begin = arena.offsets.get(view.slot, 0)
            slot = arena_slot if view.slot in arena.offsets else view.slot
            start = begin + view.offset * view.layout.dtype.itemsize
            return Place(slot, start, begin, begin + sizes[view.slot])

        starts = stage_starts(separate, freed)
        stages = [
            _Stage([], _batched(self._steps[start:stop], self._device, place_of), [])
            for start, stop in itertools.pairwise([*starts, end])
        ]
        if arena.offsets:
            stages[0].allocations.append((arena_slot, Layout((arena.size,), (1,), torch.uint8)))
        for slot, _, first, _ in separate:
            layout = Layout.of(self._tensors[slot])
            stages[bisect.bisect(starts, first) - 1].allocations.append((slot, layout))
        for slot, _, _, last in (*separate, *freed):
            if last < starts[-1]:
                stages[bisect.bisect(starts, last) - 1].freed.append(slot)
        return CompiledGraph(
            [VersionStep(tuple(slot for slot in self._written if slot < count))],
            self._device,
            stages=stages,
            blanks=[None] * (arena_slot + 1 - count),
            parts={
                slot: _Part(offset, offset + sizes[slot], self._tensors[slot].dtype)
                for slot, offset in arena.offsets.items()
            },
            is_host_memory="cpu" in self._target.device_types,
            returns=[
                (returned[i], None) if i in returned else (-1, x) for i, x in enumerate(results)
            ],
        )

    def _lifetimes(self, returned: Iterable[int]) -> dict[int, tuple[int, int]]:
        """By slot, the first and last steps that use it. Results last one step beyond the end."""
        lifetimes = dict.fromkeys(range(len(self.inputs)), (0, 0))
        uses = [(i, view.slot) for i, step in enumerate(self._steps) for view in _views_of(step)]
        for i, slot in (*uses, *((len(self._steps), slot) for slot in returned)):
            lifetimes[slot] = lifetimes.get(slot, (i, i))[0], i
        return lifetimes


def _views_of(step: Step) -> Iterable[View]:
    if isinstance(step, LaunchStep):
        return step.pointers.values()
    return (step.target, step.source) if isinstance(step, CopyStep) else (step.target,)


def _batched(
    steps: Sequence[Step], device: torch.device, place_of: Callable[[View], Place | None]
) -> list[Any]:
    batched: list[Any] = []
    for kind, group in itertools.groupby(steps, type):
        alike: list[Any] = list(group)
        batched += [_Launches(alike, device, place_of)] if kind is LaunchStep else alike
    return batched


class _Part(NamedTuple):
    """The bytes of the arena that a slot has."""

    begin: int
    end: int
    dtype: torch.dtype


class _Stage(NamedTuple):
    allocations: list[tuple[int, Layout]]
    steps: list[Any]
    freed: list[int]


@dataclasses.dataclass(eq=False, kw_only=True)
class CompiledGraph(CompiledPlan):
    """Its own `steps` come before the stages. The arena has the last slot."""

    stages: list[_Stage]
    blanks: list[Any]  # None for each slot after the inputs
    parts: dict[int, _Part]
    is_host_memory: bool
    returns: list[tuple[int, Any]]  # a slot, or -1 and a number

    def run(self, inputs: Any, stream: Any = None) -> list[Any]:
        """Takes the list over, so that an input is freed once nothing needs it."""
        for step in self.steps:
            step(inputs, None)
        frame = _Frame(self, inputs)
        tensors, addresses, device = frame.tensors, frame.addresses, self.device
        for allocations, steps, freed in self.stages:
            for slot, layout in allocations:
                tensors[slot] = layout.empty(device)
                addresses[slot] = tensors[slot].data_ptr()
            for step in steps:
                step(frame, None)
            for slot in freed:
                tensors[slot] = None
        results = [number if slot < 0 else tensors[slot] for slot, number in self.returns]
        tensors.clear()
        return results


class _Frame:
    """The tensors of one call, by slot. One in the arena is made only if a step asks for it."""

    def __init__(self, graph: CompiledGraph, inputs: list[Any]):
        self._graph = graph
        self.addresses = np.empty(len(inputs) + len(graph.blanks), np.uint64)
        self.addresses[: len(inputs)] = list(map(Tensor.data_ptr, inputs))
        inputs += graph.blanks
        self.tensors = inputs

    def __getitem__(self, slot: int) -> Tensor:
        if self.tensors[slot] is None:
            arena, (begin, end, dtype) = self.tensors[-1], self._graph.parts[slot]
            if self._graph.is_host_memory:
                # The host engine checks each access against the storage, so the part gets its own.
                part = arena.new_empty(0).set_(arena.untyped_storage()[begin:end])
            else:
                part = arena[begin:end]
            self.tensors[slot] = part.view(dtype)
        return self.tensors[slot]


class _Launches:
    """Launches in a row. No torch op comes between them, so they share a look at the stream."""

    def __init__(
        self,
        steps: Sequence[LaunchStep],
        device: torch.device,
        place_of: Callable[[View], Place | None],
    ):
        self._npu = device.index if device.type == "npu" else None
        self._launches: list[tuple[Any, int | None]] = []
        packed, patches = bytearray(), []
        for step in steps:
            start = None
            if pack := getattr(step.executable, "pack", None):
                places = {at: place_of(view) for at, view in step.pointers.items()}
                if arguments := pack(step.values, step.block_dim, places):
                    start = len(packed)
                    packed += arguments.cells + bytes(-len(arguments.cells) % _WORD)
                    patches += [((start + at) // _WORD, slot) for at, slot in arguments.patches]
            self._launches.append((step, start))
        self._executables = [step.executable for step in steps]
        self._launch_row = getattr(steps[0].executable, "launch_row", None)
        self._words = np.frombuffer(packed, np.uint64)
        self._positions, self._slots = np.array(patches, np.intp).reshape(-1, 2).T.copy()

    def __call__(self, frame: _Frame, stream: Any) -> None:
        words = self._words.copy()  # another thread may be running this plan too
        words[self._positions] += frame.addresses[self._slots]
        address, index = words.ctypes.data, self._npu
        tally.launches += len(self._launches)
        if self._launch_row and index is None:  # a stream that is captured must see each launch
            self._launch_row(self._executables, address)
            return
        with contextlib.nullcontext() if index is None else npu().device(index):
            # Reading the handle drains torch_npu's task queue, so no launch overtakes a torch op.
            handle = index is not None and torch_npu()._C._npu_getCurrentRawStream(index)
            values = _Values(handle, frame)
            for step, start in self._launches:
                values.step, values.cells = step, None if start is None else address + start
                step.executable.launch(values, step.block_dim, None)


class _Values(PackedValues):
    """One object serves each launch of a row in turn."""

    __slots__ = ("_frame", "step")
    step: LaunchStep

    def __init__(self, stream_handle: int, frame: Any):
        self.stream_handle = stream_handle
        self._frame = frame

    def __len__(self) -> int:
        return len(self.step.values)

    def __getitem__(self, position: Any) -> Any:
        view = self.step.pointers.get(position)
        return self.step.values[position] if view is None else view.of(self._frame)
