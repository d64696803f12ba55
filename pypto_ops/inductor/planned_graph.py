"""Runs a graph of our ops and views as one plan, which is made once for each key of its inputs.

Whatever is unusual about a call sends it through the graph's own code, node by node. There each op
converts or refuses its arguments as it always does.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import profiler
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from pypto_ops._torch import (
    OpOverload,
    TensorGuards,
    _disable_current_modes,
    any_requires_grad,
    dispatch_mode_count,
    is_jit_tracing,
    no_python_dispatcher,
    tree_leaves,
)
from pypto_ops._torch.compiler import _AnalyzeCustomOpInputOutputMode, _get_current_dispatch_mode
from pypto_ops.errors import LaunchError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.locks import new_lock
from pypto_ops.registry import calls
from pypto_ops.registry.op import OPS, Op
from pypto_ops.runtime.executor import CompiledPlan
from pypto_ops.runtime.graph_plan import GraphPlan
from pypto_ops.runtime.plan_cache import plans
from pypto_ops.runtime.selection import target_on
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import check_readable, overlaps_itself, span
from pypto_ops.targets.ascend.device import core_limit, has_private_format

aten = torch.ops.aten
EMPTIES = (
    *(aten.empty, aten.empty_strided, aten.empty_permuted, aten.empty_like),
    *(aten.new_empty, aten.new_empty_strided),
)
_CORES = tuple(CoreKind)
MAX_KEYS = 64  # for each graph
# After this many new keys in a row, sizes are taken to be growing. A plan would then never be used
# again, so a key is planned only when it comes back.
MAX_NEW_KEYS = 4


def record_of(node: Any) -> Op | None:
    """The op that the node calls, if that is one of ours and has a plan."""
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "pypto":
        return None
    op = OPS.get(target._opname)
    return op if op and op.plan else None


class _NotPlanned(Exception):
    """An op would refuse to write to an argument, or the autotuner has a choice to make."""


@dataclass(eq=False)
class _Key:
    """Stands for one key in the plan cache, and has what is checked on each call with it."""

    settings: Hashable
    item_sizes: list[int]
    spans: list[int]
    guard: Callable[..., bool] | None = None  # whether tensors match in all but their data
    # Pairs of inputs of which an op reads one while it writes the other.
    apart: set[tuple[int, int]] = field(default_factory=set)


class PlannedGraph:
    def __init__(self, module: GraphModule, device: torch.device, kept: Collection[int]):
        """The graph takes tensors and then numbers. `kept` is as for `GraphPlan.compile`."""
        self._module, self._device, self._kept = module, device, kept
        self._is_on_npu = device.type == "npu"
        self._keys: dict[Hashable, _Key] = {}  # the one that was used last comes last
        self._last: _Key | None = None
        self._new_keys = 0
        self._lock = new_lock()
        self._base_storages: list[weakref.ref[UntypedStorage]] = []  # in no private format

    def run(self, tensors: list[Tensor], *numbers: Any) -> Any:
        modes = dispatch_mode_count()
        # AOTAutograd makes the first call under a mode of its own, which checks users' ops.
        if modes == 1 and isinstance(_get_current_dispatch_mode(), _AnalyzeCustomOpInputOutputMode):
            with _disable_current_modes():
                return self.run(tensors, *numbers)
        plan = None if modes else self._plan_for(tensors, numbers)
        # The profiler lists only the ops that pass through the dispatcher.
        if plan is None or profiler._is_profiler_enabled:
            return self._module.forward(*tensors, *numbers)
        return plan.run(tensors)

    def _plan_for(self, tensors: list[Tensor], numbers: Sequence[Any]) -> CompiledPlan | None:
        is_tracked = torch.is_grad_enabled() and any_requires_grad(*tensors)
        if plans.watch or is_tracked or is_jit_tracing():
            return None
        key, settings = self._last, self._settings(numbers)
        if key and key.settings == settings and key.guard and key.guard(*tensors):
            self._new_keys = 0
        elif (key := self._look_up(tensors, settings)) is None:
            return None
        storages = list(map(Tensor.untyped_storage, tensors))
        if not (_fits(key, tensors, storages) and self._has_base_formats(tensors, storages)):
            return None
        if (plan := plans.get(key, None, (), ())) is None:
            with contextlib.suppress(_NotPlanned):
                plans.put(key, plan := self._plan(key, tensors, numbers))
        return None if any(storages[i] is storages[j] for i, j in key.apart) else plan

    def _settings(self, numbers: Sequence[Any]) -> Hashable:
        target = target_on(self._device)
        # The other targets' counts of workers already show the stream's limits.
        limits = map(core_limit, _CORES) if self._is_on_npu and target.name == "cpu" else ()
        return target, *map(target.workers, _CORES), *limits, repr(numbers)

    def _look_up(self, tensors: list[Tensor], settings: Hashable) -> _Key | None:
        layouts = settings, *((x.shape, x.stride(), x.dtype) for x in tensors)
        with self._lock:
            key = self._keys.pop(layouts, None)
            self._new_keys = 0 if key else self._new_keys + 1
            key = key or _Key(settings, [x.itemsize for x in tensors], list(map(span, tensors)))
            self._keys[layouts] = key
            if len(self._keys) > MAX_KEYS:
                plans.evict([self._keys.pop(next(iter(self._keys)))])
            if self._new_keys > MAX_NEW_KEYS:
                return None
            if not (key.guard and key.guard(*tensors)):
                if not all(map(self._is_ordinary, tensors)):
                    return None
                guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                key.guard = guards.check
            self._last = key
        return key

    def _is_ordinary(self, tensor: Tensor) -> bool:
        if type(tensor) not in (Tensor, Parameter) or tensor.device != self._device:
            return False
        try:
            check_readable(tensor)
        except LaunchError:
            return False
        return True

    def _has_base_formats(self, tensors: list[Tensor], storages: list[UntypedStorage]) -> bool:
        """A storage keeps its format, so torch_npu is asked only about those that are new."""
        if not self._is_on_npu:
            return True
        current, known = list(map(weakref.ref, storages)), self._base_storages
        new = (
            itertools.compress(tensors, map(operator.is_not, current, known)) if known else tensors
        )
        if any(map(has_private_format, new)):
            return False
        self._base_storages = current
        return True

    def _plan(self, key: _Key, tensors: list[Tensor], numbers: Sequence[Any]) -> CompiledPlan:
        tally.plans += 1
        with no_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
            plan = GraphPlan(target_on(self._device), self._device, tensors)
            values = dict(zip(self._module.graph.nodes, (*plan.inputs, *numbers), strict=False))

            def resolve(x: Any) -> Any:
                if isinstance(x, list | tuple):
                    return list(map(resolve, x))
                return values[x] if isinstance(x, Node) else x

            *nodes, output = self._module.graph.nodes
            for node in nodes[len(values) :]:
                args, kwargs = resolve(node.args), {k: resolve(x) for k, x in node.kwargs.items()}
                if op := record_of(node):
                    values[node] = self._add_call(plan, key, op, op.by_position(args, kwargs))
                elif getattr(node.target, "overloadpacket", None) in EMPTIES:
                    values[node] = plan.add(node.target(*args, **kwargs | {"device": "meta"}))
                else:
                    values[node] = node.target(*args, **kwargs)
            return plan.compile(resolve(output.args[0]), self._kept)

    def _add_call(self, plan: GraphPlan, key: _Key, op: Op, args: list[Any]) -> Any:
        if any(
            map(overlaps_itself, tree_leaves([args[at] for at in op.written if at < len(args)]))
        ):
            raise _NotPlanned
        if op.written and not op.allows_aliasing:
            args = calls.apart_from_written(op, args, plan.clone)
            slots = [
                {plan.slot_of(x) for x in tree_leaves(arg) if isinstance(x, Tensor)} for arg in args
            ]
            written = set().union(*(x for at, x in enumerate(slots) if at in op.written))
            pairs = itertools.product(set().union(*slots) - written, written)
            key.apart = key.apart | {pair for pair in pairs if max(pair) < len(plan.inputs)}
        tensors: list[Tensor] = []
        if (compiled := calls.plan_on(self._device, op, args, tensors)) is None:
            raise _NotPlanned
        return plan.call(compiled, tensors)


def _fits(key: _Key, tensors: list[Tensor], storages: list[UntypedStorage]) -> bool:
    """A storage can shrink under its tensor. `map` keeps the loop out of Python."""
    starts = map(operator.mul, map(Tensor.storage_offset, tensors), key.item_sizes)
    ends = map(operator.add, starts, key.spans)
    return all(map(operator.le, ends, map(UntypedStorage.nbytes, storages)))
