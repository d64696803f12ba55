"""Chooses the target that runs a launch."""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from pypto_ops.errors import LaunchError
from pypto_ops.targets.base import Target

# Each is imported when it is first chosen, since some need packages that are optional.
_TARGETS = {
    "cpu": "pypto_ops.targets.host:CpuTarget",
    "sim": "pypto_ops.runtime.simulation:SimTarget",
    "ascend": "pypto_ops.targets.ascend:AscendTarget",
    "triton": "pypto_ops.targets.triton:TritonTarget",
}
_BY_DEVICE = {"cpu": "cpu", "npu": "ascend", "cuda": "triton"}
_chosen: ContextVar[str | None] = ContextVar("target", default=None)
# What can override the device's target. A miss in `os.environ` itself is slow.
_from_environment = functools.partial(os.environ._data.get, b"PYPTO_TARGET")  # type: ignore[attr-defined]
CHOICE_GETTERS = (_chosen.get, _from_environment)


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Runs this thread's launches inside the `with` on one target.

    Outside it `PYPTO_TARGET` decides, and without that the tensors' device does.
    """
    target_named(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def adopt_host_device(device_type: str) -> None:
    """Declares that a stand-in device's tensors are host memory. They run on `sim` by default."""
    _BY_DEVICE[device_type] = "sim"
    _remembered.cache_clear()
    for name in ("cpu", "sim"):
        target_named(name).device_types += (device_type,)


@functools.cache
def target_named(name: str) -> Target:
    if name not in _TARGETS:
        raise LaunchError(f"there is no target {name!r}; the targets are {', '.join(_TARGETS)}")
    return pkgutil.resolve_name(_TARGETS[name])()


def chosen_name() -> str | None:
    """The target that overrides the tensors' own, if any does."""
    return _chosen.get() or (os.environ["PYPTO_TARGET"] if _from_environment() else None)


def is_target_forced() -> bool:
    """Whether this is inside `target(...)`, as it is inside `profile()`."""
    return _chosen.get() is not None


def target_for(device_type: str) -> Target:
    name = chosen_name() or _BY_DEVICE.get(device_type)
    if name is None:
        raise LaunchError(f"no target runs on {device_type} tensors")
    result = target_named(name)
    if device_type not in result.device_types:
        raise LaunchError(f"the {name} target cannot run on {device_type} tensors")
    return result


def target_on(device: torch.device) -> Target:
    """As `target_for`, but quicker."""
    return _remembered(device, _chosen.get() or _from_environment())


@functools.cache
def _remembered(device: torch.device, choice: str | bytes | None) -> Target:
    return target_for(device.type)
