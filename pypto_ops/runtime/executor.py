"""Runs a compiled plan on the tensors of one call.

A plan numbers its tensors, and calls each number a *slot*: first the call's inputs, then its
outputs, then scratch. It holds no tensor, so nothing here can go stale when data changes.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops._torch import increment_version
from pypto_ops.runtime.npu_terms import NpuTerms
from pypto_ops.runtime.tally import tally
from pypto_ops.targets.base import Executable

# PyTorch can neither fill nor transpose these, and in deterministic mode not even allocate them.
_FP4 = torch.float4_e2m1fn_x2


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self, device: torch.device) -> Tensor:
        shape, strides, dtype = self
        if dtype is _FP4:
            return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device).view(dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class View(NamedTuple):
    """A view of a slot's tensor, which starts `offset` elements after that tensor does."""

    slot: int
    offset: int
    layout: Layout

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        base = tensors[self.slot]
        start = int(base.storage_offset()) + self.offset
        return base.as_strided(self.layout.shape, self.layout.strides, start)


@dataclass(frozen=True)
class LaunchStep:
    executable: Executable
    block_dim: int
    values: list[Any]  # one for each parameter of the IR, with None in place of a tensor
    pointers: dict[int, View]  # by their positions in `values`
    npu_terms: NpuTerms | None  # for a launch on npu tensors

    def __call__(self, tensors: Sequence[Tensor], stream: Any) -> None:
        values, block_dim = self.values.copy(), self.block_dim
        for position, view in self.pointers.items():
            # A kernel takes only an address, so most views need not be made.
            values[position] = view.of(tensors) if view.offset else tensors[view.slot]
        if self.npu_terms:
            block_dim = self.npu_terms.block_dim(block_dim, stream)
        tally.launches += 1
        self.executable.launch(values, block_dim, stream)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is _FP4 else tensor


@dataclass(frozen=True)
class CopyStep:
    target: View
    source: View

    def __call__(self, tensors: Sequence[Tensor], stream: Any) -> None:
        _as_bytes(self.target.of(tensors)).copy_(_as_bytes(self.source.of(tensors)))


@dataclass(frozen=True)
class FillStep:
    target: View
    value: float

    def __call__(self, tensors: Sequence[Tensor], stream: Any) -> None:
        _as_bytes(self.target.of(tensors)).fill_(self.value)


@dataclass(frozen=True)
class VersionStep:
    """Tells autograd which inputs were written, or it would differentiate with stale values."""

    slots: tuple[int, ...]

    def __call__(self, tensors: Sequence[Tensor], stream: Any) -> None:
        increment_version([tensors[slot] for slot in self.slots])


@dataclass(eq=False)
class CompiledPlan:
    steps: list[Callable[[Sequence[Tensor], Any], None]]
    device: torch.device
    allocations: Sequence[Layout] = ()  # of the outputs, and then of scratch
    result_type: type | None = None  # Tensor, or the tuple or list that holds the outputs
    output_count: int = 0
    # A user's kernel may reach all of a tensor's storage, and an op only the tensor's own span.
    reaches_storage: bool = False
    # The cache calls this on each hit. It raises for a fault of the inputs that no key shows.
    check: Callable[[Sequence[Tensor]], None] | None = None
    last_use: ctypes.c_int64 = field(default_factory=ctypes.c_int64)  # as `tally.launches` was

    def run(self, inputs: Sequence[Tensor], stream: Any = None) -> Any:
        made = [layout.empty(self.device) for layout in self.allocations]
        tensors = [*inputs, *made]
        for step in self.steps:
            step(tensors, stream)
        return self.results(made)

    def results(self, made: list[Tensor]) -> Any:
        if self.result_type is None:
            return None
        return (
            made[0] if self.result_type is Tensor else self.result_type(made[: self.output_count])
        )
