"""Describes the machine, at the top of a report."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator

import torch

import pypto_ops
from pypto_ops.errors import ToolchainError
from pypto_ops.runtime import huawei_compiler
from pypto_ops.targets.ascend import device, toolchain

_SETTINGS = ("PYPTO_", "ASCEND_HOME", "ASCEND_TOOLKIT", "ASCEND_RT_", "TORCH_NPU_", "TASK_QUEUE_")


def describe_machine() -> Iterator[str]:
    chip = device.get_platform_info()
    yield f"command: {shlex.join(sys.argv)}"
    yield f"pypto-ops {pypto_ops.__version__}, Python {platform.python_version()}"
    yield f"torch {torch.__version__}, torch_npu {getattr(device.torch_npu(), '__version__', '?')}"
    yield platform.platform()
    cores = f"{chip.cube_core_num} cube and {chip.vector_core_num} vector cores"
    yield f"{device.npu().get_device_name()}, {cores}"
    yield f"PyPTO compiler: {huawei_compiler.describe()}"
    try:
        yield f"CANN: {toolchain.cann_home()}"
        command = [*toolchain.bisheng().command, "--version"]
        yield subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except ToolchainError as error:  # the binaries may all be in the cache
        yield str(error)
    yield from (
        f"{name}={x}" for name, x in sorted(os.environ.items()) if name.startswith(_SETTINGS)
    )
