"""While a stream is being captured, work that is queued on it is recorded and not done."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import tree_leaves, tree_map, tree_map_only
from pypto_ops.errors import LaunchError
from pypto_ops.standin import memory

_ALLOCATIONS = ("empty", "empty_strided")


@dataclass(eq=False)
class Capture:
    """`streams` has the one that began it, and those that have since waited for one of these."""

    streams: set[int]
    steps: list[Callable[[], Any]] = field(default_factory=list)


active: list[Capture] = []


def of(stream: Any) -> Capture | None:
    return next((capture for capture in active if stream.stream_id in capture.streams), None)


def refusal(action: str) -> LaunchError:
    return LaunchError(
        f"{action} waits for the device, which is not allowed while an NPUGraph is being captured"
    )


def by_value(arguments: Any) -> Any:
    """Arguments as they are now. Only the bytes behind an npu tensor can still change."""

    def snapshot(x: Tensor) -> Tensor:
        return x.detach().clone() if x.is_cpu else memory.alias(x)

    return tree_map_only(Tensor, snapshot, arguments)


def record_op(capture: Capture, op: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns the op's results, which hold nothing until a replay fills them with `run`'s."""
    if op.__name__.partition(".")[0] in _ALLOCATIONS:
        return run(*args, **kwargs)
    operands: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the meta tensor

    def without_data(x: Any) -> Any:
        if isinstance(x, torch.device):
            return torch.device("meta")
        if not isinstance(x, Tensor) or x.is_cpu:
            return x
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        operands[id(meta)] = meta, x
        return meta

    def allocate(meta: Tensor) -> Tensor:
        _, operand = operands.get(id(meta), (None, None))
        if operand is None:
            return _unwritten(meta)
        if operand.shape != meta.shape:  # an empty `out=`
            memory.rebind(operand, _unwritten(meta))
        return operand

    meta_args, meta_kwargs = tree_map(without_data, (args, kwargs))
    try:
        shapes = op(*meta_args, **meta_kwargs)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
            raise refusal(f"{op}, whose result depends on data,") from error
        raise
    results = tree_map_only(Tensor, allocate, shapes)
    is_new = [isinstance(x, Tensor) and id(x) not in operands for x in tree_leaves(shapes)]
    args, kwargs, targets = by_value((args, kwargs, tree_leaves(results)))

    def step() -> None:
        values = tree_leaves(run(*args, **kwargs))
        for target, value, new in zip(targets, values, is_new, strict=True):
            if new and value is not None and target.numel():
                target.copy_(value)

    capture.steps.append(step)
    return results


def _unwritten(like: Tensor) -> Tensor:
    """NaNs, so that a script which reads it before a replay does not pass by luck."""
    host = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=memory.HOST)
    return memory.on_device(host.fill_(math.nan if host.is_floating_point() else 0))
