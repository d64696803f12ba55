"""Takes a call of an op to its plan: from the cache, or else newly made, tuned and compiled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import (
    _disable_current_modes,
    dispatch_mode_count,
    no_python_dispatcher,
    tree_leaves,
    tree_map_only,
)
from pypto_ops.errors import LaunchError
from pypto_ops.planning.policy import policy_for
from pypto_ops.registry.op import Op
from pypto_ops.runtime.call_site import MISS, CallSite
from pypto_ops.runtime.executor import CompiledPlan
from pypto_ops.runtime.plan import Plan
from pypto_ops.runtime.plan_cache import call_key, plans
from pypto_ops.runtime.selection import target_on
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import (
    check_storage,
    check_writable,
    copy_with_storage,
    is_abstract,
    is_on_npu,
    overlaps_itself,
    shared_device,
)
from pypto_ops.targets.ascend.device import in_base_format
from pypto_ops.targets.base import Target


def make_plan(op: Op, args: Sequence[Any], target: Target, candidate: int = 0) -> Plan:
    """It reads no data, so the tensors may be meta or fake. Their sizes must be plain integers."""
    assert op.outputs and op.plan
    plan = Plan(target, candidate)
    # A plan must be the same while PyTorch traces. A mode would see its meta tensors, and the
    # Python dispatcher has other rules for views. `Plan.check` needs version counters.
    without_modes = _disable_current_modes() if dispatch_mode_count() else contextlib.nullcontext()
    with without_modes, no_python_dispatcher(), torch.inference_mode(False):
        args = _map_tensors(plan.add_input, op.with_defaults(args))
        plan.add_outputs(op.outputs(*args))
        op.plan(plan, plan.outputs, *args)
        plan.check()
    return plan


def entry_point(op: Op) -> Callable[..., Any]:
    """The op as a plain function, with a call site of its own."""
    site = CallSite()

    def call(*args: Any) -> Any:
        result = site.run(*args)
        return run(op, args, site) if result is MISS else result

    return call


def run(op: Op, args: Sequence[Any], site: CallSite) -> Any:
    args = [_readable(op, at, value) for at, value in enumerate(args)]
    if op.written and not op.allows_aliasing:
        args = apart_from_written(op, args, Tensor.clone)
    tensors: list[Tensor] = []
    key = call_key(op, args, tensors)
    # The engine does not look for inputs that share memory.
    if compiled := plans.get(key, None if op.written else site, args, tensors):
        return compiled.run(tensors)

    # A CPU tensor with no axes goes along with a tensor on any device.
    device = next((x.device for x in tensors if not _is_cpu_scalar(x)), tensors[0].device)
    if device.type not in ("cpu", "meta") and any(map(_is_cpu_scalar, tensors)):
        return run(op, _map_tensors(lambda x: x.to(device) if _is_cpu_scalar(x) else x, args), site)
    shared_device(f"pypto.{op.name}", named_tensors(op, args))

    tally.plans += 1
    watch = plans.watch
    plan = make_plan(op, args, (watch and watch.rehearsed) or target_on(device))
    is_settled = True
    if plan.choices and not (watch and watch.rehearsed):
        best = _tune(op, plan, args, device)
        plan, is_settled = make_plan(op, args, plan.target, best or 0), best is not None
    if watch:
        if watch.report_call:
            watch.report_call(op, args)
        for launch in plan.launches:
            watch.report(*launch)
        if watch.rehearsed:
            return tree_map_only(Tensor, lambda x: torch.empty_like(x, device=device), plan.outputs)
    compiled = plan.compile(device, _written_slots(op, args))
    if is_settled:
        plans.put(key, compiled)
    return compiled.run(tensors)


def plan_on(
    device: torch.device, op: Op, args: Sequence[Any], tensors: list[Tensor]
) -> CompiledPlan | None:
    """The plan of a call whose meta tensors stand for tensors on `device`. It fills in `tensors`.

    There is none if it has to be tuned, which takes real tensors.
    """
    key = call_key(op, args, tensors, device)
    if compiled := plans.get(key, None, args, tensors):
        return compiled
    tally.plans += 1
    plan = make_plan(op, args, target_on(device))
    if plan.choices:
        return None
    plans.put(key, compiled := plan.compile(device, _written_slots(op, args)))
    return compiled


def _tune(op: Op, plan: Plan, args: Sequence[Any], device: torch.device) -> int | None:
    def prepare(candidate: int) -> Callable[[], Any]:
        written, tensors = _written_slots(op, args), named_tensors(op, args).values()
        spared = [copy_with_storage(x) if i in written else x for i, x in enumerate(tensors)]
        compiled: CompiledPlan = make_plan(op, args, plan.target, candidate).compile(device)
        return functools.partial(compiled.run, spared)

    return policy_for(plan.target).fastest_plan(plan, prepare, device)


def named_tensors(op: Op, args: Sequence[Any]) -> dict[str, Tensor]:
    """In the order of their slots."""
    tensors = {}
    for name, value in zip(op.argument_names, args, strict=False):
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, list | tuple):
            tensors |= {f"{name}[{i}]": x for i, x in enumerate(value) if isinstance(x, Tensor)}
    return tensors


def _written_slots(op: Op, args: Sequence[Any]) -> list[int]:
    written = [op.argument_names[at] for at in op.written]
    names = named_tensors(op, args) if written else ()
    return [slot for slot, name in enumerate(names) if name.partition("[")[0] in written]


def apart_from_written(op: Op, args: Sequence[Any], clone: Callable[[Tensor], Tensor]) -> list[Any]:
    """Copies each input whose storage the op writes, since it could change before it is read."""
    written = tree_leaves([args[at] for at in op.written if at < len(args)])
    storages = [x.untyped_storage() for x in written if isinstance(x, Tensor)]

    def apart(tensor: Tensor) -> Tensor:
        return clone(tensor) if tensor.untyped_storage() in storages else tensor

    return [x if at in op.written else _map_tensors(apart, [x])[0] for at, x in enumerate(args)]


def _map_tensors(function: Callable[[Tensor], Tensor], args: Sequence[Any]) -> list[Any]:
    return [
        function(x)
        if isinstance(x, Tensor)
        else _map_tensors(function, x)
        if isinstance(x, list | tuple)
        else x
        for x in args
    ]


def _is_cpu_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 0


def _readable(op: Op, position: int, value: Any) -> Any:
    """A tensor whose bytes are its values. A plan's copies would not check that by themselves.

    Compiled graphs call an op without the dispatcher, which would resolve a lazy negation.
    """
    if type(value) is list:
        return [_readable(op, position, item) for item in value]
    if not isinstance(value, Tensor) or is_abstract(value):
        return value
    try:
        plain = value.clone() if value._is_zerotensor() else value
        check_storage(plain)
        plain = in_base_format(plain) if is_on_npu(plain) else plain
        plain = plain.resolve_neg() if plain.is_neg() else plain
        if position in op.written:
            _check_written(value, plain)
    except LaunchError as error:
        name = op.argument_names[position]
        raise type(error)(f"pypto.{op.name}: argument {name}: {error}") from None
    return plain


def _check_written(tensor: Tensor, plain: Tensor) -> None:
    check_writable(tensor)
    if plain is not tensor:
        raise LaunchError(
            "it is written in place, so it must be an ordinary tensor: no lazy negation, and none "
            "of torch_npu's private formats"
        )
    if overlaps_itself(tensor):
        raise LaunchError("it is written in place, but some of its elements share their memory")
