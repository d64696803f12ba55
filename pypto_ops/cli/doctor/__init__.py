"""Report what each target has and lacks on this machine, and how to supply what is missing."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import shutil
from collections.abc import Callable

import torch

import pypto_ops
from pypto_ops.cli.doctor import probes
from pypto_ops.errors import ToolchainError
from pypto_ops.runtime import huawei_compiler
from pypto_ops.targets.ascend import device, toolchain
from pypto_ops.targets.cache import cache_directory
from pypto_ops.targets.host.toolchain import host_compiler, instruction_set
from pypto_ops.targets.triton import require_triton


def _torch_npu() -> str:
    try:
        # Where CANN is missing, the package is found but does not import.
        return importlib.import_module("torch_npu").__version__
    except (ImportError, RuntimeError, OSError) as error:
        release = ".".join(torch.__version__.split(".")[:2])
        raise ToolchainError(
            f"{error}. Use a CPU build of torch, source CANN's set_env.sh, "
            f"and run: pip install 'torch_npu=={release}.*'"
        ) from None


def _npu() -> str:
    device.require_ascend_950()
    info = device.get_platform_info()
    cores = f"{info.cube_core_num} cube and {info.vector_core_num} vector cores"
    return f"{device.npu().get_device_name()}, {cores}"


def _triton() -> str:
    require_triton()
    return importlib.import_module("triton").__version__


def _gpu() -> str:
    if not torch.cuda.is_available() or torch.version.hip:
        raise ToolchainError(
            "PyTorch sees no NVIDIA GPU. Install its CUDA build, and check nvidia-smi. "
            "Without a GPU, PYPTO_TARGET=triton interprets kernels on CPU tensors."
        )
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise ToolchainError(f"it is sm_{major}{minor}, and Triton needs sm_80 or later")
    return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"


def _c_compiler() -> str:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        raise ToolchainError("Triton builds its launchers with one. Install gcc, or set CC.")
    return found


def _cache() -> str:
    directory = cache_directory()
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ToolchainError(f"cannot write {directory}. Set PYPTO_CACHE_DIR to one that you can.")
    return str(directory)


_HOST = {
    "C++ compiler": lambda: host_compiler().command[0],
    "instruction set": instruction_set,
    "cache": _cache,
}
# Each check describes what it found, or raises a ToolchainError that has the fix.
_CHECKS: dict[str, dict[str, Callable[[], object]]] = {
    "cpu": dict(_HOST),
    "sim": dict(_HOST),
    "ascend": {
        "torch_npu": _torch_npu,
        "NPU": _npu,
        "CANN": toolchain.cann_home,
        "PyPTO compiler": huawei_compiler.describe,
        "bisheng": lambda: toolchain.bisheng().command[0],
        "PTO-ISA headers": toolchain.pto_include,
        "cache": _cache,
    },
    "triton": {"Triton": _triton, "GPU": _gpu, "C compiler": _c_compiler, "cache": _cache},
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        choices=_CHECKS,
        help="check only this one, and fail if it is not ready; ascend also runs three kernels",
    )


def run(args: argparse.Namespace) -> int:
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"pypto-ops {pypto_ops.__version__}, {versions}")
    ready = [
        _report(name, runs_kernels=args.target == "ascend")
        for name in ([args.target] if args.target else _CHECKS)
    ]
    return 0 if any(ready) else 1


def _report(target: str, runs_kernels: bool) -> bool:
    lines, is_ready = [], True
    for name, check in _CHECKS[target].items():
        try:
            lines.append(f"  found    {name}: {check()}")
        except ToolchainError as error:
            lines.append(f"  missing  {name}: {error}")
            is_ready = False
    for kind in probes.KINDS if runs_kernels and is_ready else ():
        try:
            lines.append(f"  ran      a {kind} kernel: {probes.probe(kind)}")
        except ToolchainError as error:
            lines.append(f"  failed   a {kind} kernel: {error}")
            is_ready = False
            break
    print(f"\n{target}: {'ready' if is_ready else 'not ready'}", *lines, sep="\n")
    return is_ready
