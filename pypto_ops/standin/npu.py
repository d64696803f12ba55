"""`torch.npu` for the stand-in: one device, described as the chip that `sim` models."""

from __future__ import annotations

import types
from dataclasses import dataclass

import torch

from pypto_ops.runtime.platform import get_platform_info
from pypto_ops.standin.memory import Device, check_device
from pypto_ops.standin.streams import Event as Event
from pypto_ops.standin.streams import Stream as Stream
from pypto_ops.standin.streams import current_stream as current_stream
from pypto_ops.standin.streams import default_stream as default_stream
from pypto_ops.standin.streams import set_stream as set_stream
from pypto_ops.standin.streams import stream as stream

# Scripts look for "Ascend950" in the name, and skip their kernels without it.
_NAME = "Ascend950PR (pypto-ops stand-in)"
_SOC_VERSION = 260

config = types.SimpleNamespace(allow_internal_format=False)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    cube_core_num: int
    vector_core_num: int


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    pass


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    check_device(device)


class device:
    def __init__(self, device: Device):
        check_device(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def synchronize(device: Device = None) -> None:
    check_device(device)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_properties(device: Device = None) -> DeviceProperties:
    check_device(device)
    platform = get_platform_info()
    return DeviceProperties(_NAME, platform.cube_core_num, platform.vector_core_num)


def get_soc_version() -> int:
    return _SOC_VERSION


def is_bf16_supported() -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def empty_cache() -> None:
    pass


# Random numbers come from the CPU's generator.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)


def _is_in_bad_fork() -> bool:
    return False
