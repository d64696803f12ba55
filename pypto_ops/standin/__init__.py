"""A stand-in `npu` device in host memory, so that Ascend scripts run unchanged with no NPU."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

import torch

from pypto_ops._torch.device import (
    _setup_privateuseone_for_python_backend,
    privateuse1_backend_name,
)
from pypto_ops.errors import LaunchError
from pypto_ops.runtime.kernel import Kernel
from pypto_ops.runtime.selection import adopt_host_device
from pypto_ops.standin import (
    aten,
    attention,
    autocast,
    memory,
    npu,
    overrides,
    profiler,
    pypto,
    rng,
    torch_npu,
)

__all__ = ["install"]


@functools.cache
def install() -> None:
    """Provides the `npu` device, `torch.npu`, `torch_npu`, `pypto` and `pypto_pro`.

    This lasts until the process ends. A second call does nothing.
    """
    holder = privateuse1_backend_name()
    if holder != "privateuseone":
        raise LaunchError(
            f"the stand-in needs PyTorch's one slot for an outside device, but {holder!r} holds "
            "it. If torch_npu is installed, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and do not import "
            "it before the stand-in is installed"
        )
    _setup_privateuseone_for_python_backend("npu", npu)
    memory.intercept_storage_allocation()
    aten.register(overrides.kernels())
    overrides.register()
    attention.register()
    rng.register()
    autocast.register()
    torch.accelerator.synchronize = npu.synchronize
    # A backward pass on a device thread would not see the caller's `with target(...)`.
    torch.autograd.set_multithreading_enabled(False)
    adopt_host_device("npu")
    sys.modules.update({"torch_npu": torch_npu, "torch_npu.npu": npu, "pypto": pypto})
    sys.modules["torch_npu.profiler"] = profiler
    # Scripts count and clear a kernel's compiled variants through these private names of Huawei's.
    for name in ("_compiled_by_signature", "_kernel_def_by_static_signature"):
        setattr(Kernel, name, property(lambda kernel: kernel._variants))
    # Huawei's own pypto_pro, if it is installed, cannot launch on this device.
    sys.path.insert(0, str(Path(__file__).parents[1] / "_alias"))
