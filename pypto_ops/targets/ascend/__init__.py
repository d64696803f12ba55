"""The `ascend` target: PTO-ISA C++, built by `bisheng` and launched on a torch_npu stream."""

from __future__ import annotations

from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel
from pypto_ops.targets.ascend import device
from pypto_ops.targets.ascend.codegen import generate
from pypto_ops.targets.ascend.executable import AscendExecutable
from pypto_ops.targets.ascend.toolchain import build_kernel


class AscendTarget:
    name = "ascend"
    device_types: tuple[str, ...] = ("npu",)

    def workers(self, core: CoreKind) -> int:
        return device.core_limit(core) or device.get_platform_info().cores(core)

    def emit(self, kernel: Kernel) -> str:
        return generate(kernel)

    def build(self, kernel: Kernel, timeout: float) -> AscendExecutable:
        if device.has_real_npu():
            device.require_ascend_950()
        return AscendExecutable(kernel, build_kernel(kernel, timeout))
