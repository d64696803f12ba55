"""The chip that launch code should plan for."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["PlatformInfo", "get_platform_info"]


@dataclass(frozen=True)
class PlatformInfo:
    """The core counts bound `block_dim`. `core_num` is the one for a mixed kernel."""

    soc_version: str = "DAV_3510"
    core_num: int = 28
    cube_core_num: int = 28
    vector_core_num: int = 56
    arch: str = "a5"


def get_platform_info(force_refresh: bool = False) -> PlatformInfo:
    """Describes an Ascend 950PR, with 28 cube cores and 56 vector cores."""
    return PlatformInfo()
