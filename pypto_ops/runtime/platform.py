"""The chip that launch code should plan for."""

from pypto_ops.targets.ascend.device import PlatformInfo, get_platform_info

__all__ = ["PlatformInfo", "get_platform_info"]
