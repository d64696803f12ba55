"""Notes the calls that `explain` sees, so that their launches can be simulated later.

A call is simulated on tensors of its own, and equal calls, such as those of a model's layers, once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import _disable_current_modes, tree_leaves, tree_map_only
from pypto_ops.registry import calls
from pypto_ops.registry.op import Op
from pypto_ops.runtime.executor import Layout
from pypto_ops.runtime.kernel import Launcher
from pypto_ops.runtime.plan_cache import Watch, plans
from pypto_ops.runtime.profiler import profile
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.simulation import findings
from pypto_ops.runtime.tensors import is_abstract, span

# Indices, lengths and masks decide how much work a kernel does. Other tensors become zeros.
_KEPT_DTYPES = (torch.int32, torch.int64, torch.bool)
_MAX_KEPT_BYTES = 16 << 20


@dataclass(frozen=True)
class _Operand:
    layout: Layout
    nbytes: int
    content: bytes | None

    @classmethod
    def of(cls, tensor: Tensor) -> _Operand:
        nbytes, content = span(tensor), None
        if tensor.dtype in _KEPT_DTYPES and 0 < nbytes <= _MAX_KEPT_BYTES:
            content = tensor.as_strided((nbytes // tensor.itemsize,), (1,)).cpu().numpy().tobytes()
        return cls(Layout.of(tensor), nbytes, content)

    def tensor(self) -> Tensor:
        shape, strides, dtype = self.layout
        if self.content:
            return torch.frombuffer(bytearray(self.content), dtype=dtype).as_strided(shape, strides)
        zeros = torch.zeros(self.nbytes, dtype=torch.uint8, device="cpu")
        return zeros.view(dtype).as_strided(shape, strides)


@dataclass(eq=False)
class Call:
    """A call of one of our ops, or a launch of a user's kernel."""

    callee: Op | Launcher
    args: Sequence[Any]  # with an `_Operand` for each tensor

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in tree_leaves(self.args) if isinstance(x, _Operand))

    @functools.cached_property
    def launchers(self) -> list[Launcher]:
        """As it is planned for a 950."""
        if isinstance(self.callee, Launcher):
            return [self.callee]
        args = tree_map_only(_Operand, lambda x: x.layout.empty(torch.device("meta")), self.args)
        return [
            x.launcher for x in calls.make_plan(self.callee, args, target_named("sim")).launches
        ]

    @functools.cached_property
    def microseconds(self) -> list[float]:
        callee = self.callee
        run = calls.entry_point(callee) if isinstance(callee, Op) else replace(callee, stream=None)
        with findings("off"), profile() as times, torch.no_grad():
            run(*tree_map_only(_Operand, _Operand.tensor, self.args))
        return [launch.microseconds for launch in times.launches]


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel, as it would be on an Ascend 950."""

    name: str
    block_dim: int
    _call: Call = field(repr=False)
    _index: int = field(repr=False)

    @property
    def microseconds(self) -> float:
        """An estimate, for which the launch is simulated when it is first asked for."""
        return self._call.microseconds[self._index]


def launches_of(seen: Sequence[Call]) -> list[Launch]:
    return [
        Launch(x.kernel._options.name, x.block_dim, call, i)
        for call in seen
        for i, x in enumerate(call.launchers)
    ]


@contextlib.contextmanager
def noting_calls(seen: list[Call]) -> Iterator[None]:
    outer, distinct = plans.watch, dict[Hashable, Call]()

    def note(callee: Op | Launcher, args: Sequence[Any]) -> None:
        with _disable_current_modes():
            call = Call(callee, tree_map_only(Tensor, _Operand.of, list(args)))
        if isinstance(callee, Op):
            call = distinct.setdefault((callee, *tree_leaves(call.args)), call)
        seen.append(call)

    def report(launcher: Launcher, args: tuple[Any, ...]) -> None:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if tensors and not any(map(is_abstract, tensors)):  # those of an op's plan are meta tensors
            note(launcher, args)
        if outer:
            outer.report(launcher, args)

    with plans.watched(Watch(report, outer.rehearsed if outer else None, note)):
        yield
