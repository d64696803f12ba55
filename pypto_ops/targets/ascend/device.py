"""Asks torch_npu about the chip, its streams and its tensors."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch

from pypto_ops.errors import ToolchainError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel

_ND = 2
_BASE_FORMATS = (0, 1, _ND, 30)  # NCHW, NHWC, ND and NCDHW lie as their strides say


@dataclass(frozen=True)
class PlatformInfo:
    """The core counts bound `block_dim`. `core_num` is the one for a mixed kernel."""

    soc_version: str = "DAV_3510"
    core_num: int = 28
    cube_core_num: int = 28
    vector_core_num: int = 56
    arch: str = "a5"

    def cores(self, core: CoreKind) -> int:
        return self.cube_core_num if core is CoreKind.CUBE else self.vector_core_num


def npu() -> Any:
    """`torch.npu`, which torch_npu adds to torch."""
    return torch.npu  # type: ignore[attr-defined]


def torch_npu() -> Any:
    return sys.modules["torch_npu"]


def limiting_core(kernel: Kernel) -> CoreKind:
    """The kind of core of which each block takes one."""
    uses_cube = any(program.core is CoreKind.CUBE for program in kernel.programs)
    return CoreKind.CUBE if uses_cube else CoreKind.VECTOR


def core_limit(core: CoreKind, stream: Any = None) -> int | None:
    """The cores that a stream may use, by default the current one, or None if it may use all."""
    if "torch_npu" not in sys.modules or not npu().is_initialized():
        return None
    native = torch_npu()._C
    if isinstance(stream, npu().Stream):
        identity = stream.stream_id, stream.device_index, stream.device_type
    else:
        identity = native._npu_getCurrentStream(npu().current_device())
    limit = native._npu_get_stream_res_limit(*identity, int(core is CoreKind.VECTOR))
    return limit if limit < get_platform_info().cores(core) else None


def has_private_format(tensor: torch.Tensor) -> bool:
    """Whether an npu tensor's bytes lie in another order than its strides say."""
    return torch_npu().get_npu_format(tensor) not in _BASE_FORMATS


def in_base_format(tensor: torch.Tensor) -> torch.Tensor:
    return torch_npu().npu_format_cast(tensor, _ND) if has_private_format(tensor) else tensor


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
