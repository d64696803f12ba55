"""C++ that drives the engine in `csrc/host`: the `cpu` target, and what `sim` runs."""

from __future__ import annotations

import torch

from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel
from pypto_ops.targets.host.codegen import generate
from pypto_ops.targets.host.executable import HostExecutable
from pypto_ops.targets.host.toolchain import build_kernel


class CpuTarget:
    name = "cpu"
    device_types: tuple[str, ...] = ("cpu",)

    def workers(self, core: CoreKind) -> int:
        return torch.get_num_threads()

    def emit(self, kernel: Kernel) -> str:
        return generate(kernel, traced=False).source

    def build(self, kernel: Kernel, timeout: float) -> HostExecutable:
        return build_executable(kernel, timeout, traced=False)


def build_executable(kernel: Kernel, timeout: float, traced: bool) -> HostExecutable:
    code = generate(kernel, traced)
    library = build_kernel(kernel.name, code.source, code.parts, timeout)
    return HostExecutable(code.legend, library)
