"""`pypto_ops.autotune`: chooses a tiling key by trying each."""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pypto_ops.errors import CompileError, LaunchError, LaunchTypeError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime import tracing
from pypto_ops.runtime.fingerprint import fingerprint
from pypto_ops.runtime.profiler import profile
from pypto_ops.runtime.selection import target_on
from pypto_ops.targets.cache import cache_key, store_choice, stored_choice
from pypto_ops.targets.host.toolchain import instruction_set

_REPEATS = 7
Key = dict[str, int]


def autotune(keys: Sequence[Key]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `launch(key, *args)`, which is then called without `key` and gets the fastest.

    The choice is made once for each target and each set of shapes, strides and dtypes, and is kept
    in the cache. Trials run on copies of the tensors. On `sim` they go by the estimated time on an
    Ascend 950. A key that does not compile, or that the launch refuses, is passed over.
    """
    keys = list(keys)
    if not keys or not all(isinstance(key, dict) for key in keys):
        raise LaunchTypeError(f"autotune takes a list of one or more dicts, got {keys!r}")

    def decorate(launch: Callable[..., Any]) -> Callable[..., Any]:
        chosen: dict[Any, Key] = {}

        @functools.wraps(launch)
        @tracing.skipped_by_dynamo
        def tuned(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                torch._dynamo.graph_break(msg=tracing.NEEDS_AN_OP)
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if not tensors or any(x.is_meta or isinstance(x, FakeTensor) for x in tensors):
                return launch(keys[0], *args, **kwargs)
            device, target = tensors[0].device, target_on(tensors[0].device)
            layouts = tuple((x.shape, x.stride(), x.dtype) for x in tensors)
            work = (target.name, target.workers(CoreKind.CUBE), device, layouts)
            if work not in chosen:
                name = cache_key(fingerprint(launch), keys, work, _hardware(device))
                if (index := stored_choice(name)) not in range(len(keys)):
                    index = _fastest(keys, launch, args, kwargs, device)
                    store_choice(name, index)
                chosen[work] = keys[index]
            return launch(chosen[work], *args, **kwargs)

        return tuned

    return decorate


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return instruction_set()
    return torch.get_device_module(device).get_device_name(device)


def _fastest(
    keys: list[Key], launch: Callable[..., Any], args: Any, kwargs: Any, device: torch.device
) -> int:
    times, errors = [], []
    for key in keys:
        copies, named_copies = tree_map_only(Tensor, _copy, (args, kwargs))
        try:
            times.append(_cost(functools.partial(launch, key, *copies, **named_copies), device))
        except (CompileError, LaunchError) as error:
            times.append(math.inf)
            errors.append(error)
    if len(errors) == len(keys):
        raise errors[0]
    return times.index(min(times))


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and offset, since a `Ptr` may reach the whole allocation."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _cost(run: Callable[[], Any], device: torch.device) -> float:
    if target_on(device).name == "sim":
        with profile() as estimates:
            run()
        return sum(timeline.microseconds for timeline in estimates._timelines)

    def run_to_end() -> None:
        run()
        torch.get_device_module(device).synchronize(device)

    run_to_end()  # to compile it
    return min(timeit.repeat(run_to_end, number=1, repeat=_REPEATS))
