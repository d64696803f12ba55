"""A plan: what one call of an op allocates, copies, fills and launches, as data.

A plan is written in meta tensors, which have shapes, strides and dtypes but no data. Views of them
are free to make. Whatever touches data must be a step of the plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pypto_ops.runtime.executor import CompiledPlan, CopyStep, FillStep, Layout, VersionStep, View
from pypto_ops.runtime.kernel import Kernel, Launcher
from pypto_ops.targets.base import Target

_Option = TypeVar("_Option")


class Launch(NamedTuple):
    launcher: Launcher
    args: tuple[Any, ...]


class Copy(NamedTuple):
    target: Tensor
    source: Tensor


class Fill(NamedTuple):
    target: Tensor
    value: float


class Plan:
    def __init__(self, target: Target, candidate: int = 0):
        """`candidate` says which option `choose` gives."""
        self.target = target
        self.steps: list[Launch | Copy | Fill] = []
        self.outputs: Any = None  # a tensor, or a tuple or list of them
        self.choices: list[tuple[Any, Sequence[Any]]] = []  # each piece of work, with its options
        self._candidate = candidate
        self._tensors: list[Tensor] = []  # by slot
        self._slots: dict[torch.UntypedStorage, int] = {}
        self._input_count = 0

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def add_input(self, tensor: Tensor) -> Tensor:
        """Returns the meta tensor that stands for it."""
        self._input_count += 1
        shape, strides = tensor.shape, tensor.stride()
        return self._add(torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta"))

    def add_outputs(self, outputs: Any) -> None:
        """They are new meta tensors, and come after all the inputs and before any scratch."""
        self.outputs = outputs
        for tensor in _listed(outputs):
            if tensor.untyped_storage() in self._slots:
                raise RuntimeError("each output must be a new tensor, and not a view of another")
            self._add(tensor)

    def _add(self, tensor: Tensor) -> Tensor:
        self._slots[tensor.untyped_storage()] = len(self._tensors)
        self._tensors.append(tensor)
        return tensor

    # What an op calls

    def launch(self, kernel: Kernel, block_dim: int, key: dict[str, int], *args: Any) -> None:
        """The kernel's dtypes are those of the tensors. Without a tiling key, `key` is empty."""
        self.steps.append(Launch(kernel.launcher_for(block_dim, key, args), args))

    def copy(self, target: Tensor, source: Tensor) -> None:
        """As `Tensor.copy_`, this broadcasts and converts."""
        self.steps.append(Copy(target, source))

    def fill(self, target: Tensor, value: float) -> None:
        self.steps.append(Fill(target, value))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Contiguous scratch, which each call allocates anew."""
        return self._add(torch.empty(shape, dtype=dtype, device="meta"))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.fill(scratch := self.empty(shape, dtype), 0)
        return scratch

    def contiguous(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor itself if it is contiguous and of this dtype, and otherwise a copy."""
        if tensor.is_contiguous() and dtype in (None, tensor.dtype):
            return tensor
        self.copy(scratch := self.empty(tensor.shape, dtype or tensor.dtype), tensor)
        return scratch

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view if there is one, and otherwise a copy."""
        reshaped = tensor.reshape(shape)
        is_view = reshaped.untyped_storage() is tensor.untyped_storage()
        return reshaped if is_view else self.contiguous(tensor).view(shape)

    def choose(self, work: Any, options: Sequence[_Option]) -> _Option:
        """One of several ways to do `work`, the likeliest first. The autotuner times each."""
        if len(options) > 1:
            self.choices.append((work, options))
        return options[min(self._candidate, len(options) - 1)]

    # What is done with a finished plan

    def check(self) -> None:
        """An ATen op on a meta tensor does nothing, so an op that used one would be wrong."""
        if any(tensor._version for tensor in self._tensors):
            raise RuntimeError("a plan's tensor was changed in place: use plan.fill or plan.copy")
        for step in self.steps:
            for value in step.args if isinstance(step, Launch) else step:
                if isinstance(value, Tensor):
                    self._view(value)

    def compile(self, device: torch.device, written: Sequence[int] = ()) -> CompiledPlan:
        """Builds the kernels. `written` has the slots of the inputs that the op may change."""
        steps: list[Any] = []
        for step in self.steps:
            if isinstance(step, Launch):
                steps.append(step.launcher.compile(self.target, device, step.args, self._view))
            elif isinstance(step, Copy):
                steps.append(CopyStep(self._view(step.target), self._view(step.source)))
            else:
                steps.append(FillStep(self._view(step.target), step.value))
        if written:
            steps.append(VersionStep(tuple(written)))
        allocations = [Layout.of(tensor) for tensor in self._tensors[self._input_count :]]
        result_type = None if self.outputs is None else type(self.outputs)
        return CompiledPlan(steps, device, allocations, result_type, len(_listed(self.outputs)))

    def _view(self, tensor: Tensor) -> View:
        slot = self._slots.get(tensor.untyped_storage())
        if slot is None or tensor.dtype is not self._tensors[slot].dtype:
            raise RuntimeError(
                "a step names a tensor that is no view of one of the plan's: make new tensors "
                "with plan.empty, plan.zeros, plan.contiguous or plan.reshape"
            )
        return View(slot, int(tensor.storage_offset()), Layout.of(tensor))


def _listed(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs or ())
