"""Asks torch_npu which chip is present."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch

from pypto_ops.errors import ToolchainError


@dataclass(frozen=True)
class PlatformInfo:
    """The core counts bound `block_dim`. `core_num` is the one for a mixed kernel."""

    soc_version: str = "DAV_3510"
    core_num: int = 28
    cube_core_num: int = 28
    vector_core_num: int = 56
    arch: str = "a5"


def npu() -> Any:
    """`torch.npu`, which torch_npu adds to torch."""
    return torch.npu  # type: ignore[attr-defined]


def has_real_npu() -> bool:
    """The stand-in device provides `torch_npu` too, but not its native module."""
    return "torch_npu._C" in sys.modules and npu().is_available()


def require_ascend_950() -> None:
    if not has_real_npu():
        raise ToolchainError(
            "no NPU was found. It needs torch_npu, and a driver with which `npu-smi info` lists it."
        )
    if (platform := get_platform_info()).arch != "a5":
        raise ToolchainError(f"this NPU is {platform.soc_version}, and not an Ascend 950.")


def get_platform_info(force_refresh: bool = False) -> PlatformInfo:
    """Describes the NPU, or without one an Ascend 950PR with 28 cube and 56 vector cores.

    The NPU is asked once, or again with `force_refresh`. One that is not an Ascend 950 has its
    device name as `soc_version`, and an empty `arch`.
    """
    if "torch_npu._C" not in sys.modules:
        return _DEFAULT
    if force_refresh:
        _query.cache_clear()
    return _query()


_DEFAULT = PlatformInfo()


@functools.cache
def _query() -> PlatformInfo:
    if not has_real_npu():
        return _DEFAULT
    device = npu().get_device_properties(npu().current_device())
    counts = (device.cube_core_num, device.cube_core_num, device.vector_core_num)
    if "Ascend950" not in device.name:
        return PlatformInfo(device.name, *counts, arch="")
    return PlatformInfo(_DEFAULT.soc_version, *counts)
