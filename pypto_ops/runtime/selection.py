"""Chooses the target that runs a launch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from pypto_ops.errors import LaunchError
from pypto_ops.targets.base import Target
from pypto_ops.targets.host import CpuTarget

_TARGETS: dict[str, Target] = {"cpu": CpuTarget()}
_BY_DEVICE = {"cpu": "cpu"}
_chosen: ContextVar[str | None] = ContextVar("target", default=None)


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


def target_named(name: str) -> Target:
    if name not in _TARGETS:
        raise LaunchError(f"there is no target {name!r}; the targets are {', '.join(_TARGETS)}")
    return _TARGETS[name]


def target_for(device_type: str) -> Target:
    name = _chosen.get() or os.environ.get("PYPTO_TARGET") or _BY_DEVICE.get(device_type)
    if name is None:
        raise LaunchError(f"no target runs on {device_type} tensors")
    result = target_named(name)
    if device_type not in result.device_types:
        raise LaunchError(f"the {name} target cannot run on {device_type} tensors")
    return result
