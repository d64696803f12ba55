"""Finds CANN, and builds a kernel with its compiler, `bisheng`."""

from __future__ import annotations

import functools
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from pypto_ops.errors import ToolchainError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.names import identifier
from pypto_ops.ir.nodes import Kernel
from pypto_ops.ir.ops.debug import prints
from pypto_ops.targets.ascend.codegen import generate
from pypto_ops.targets.cache import any_library, cache_key, cached_library
from pypto_ops.targets.compiler import CSRC, Compiler, CompilerFailed

_SET_UP_CANN = "Install the CANN toolkit and source its set_env.sh"

_FLAGS = ("-std=c++17", "-fPIC", "-shared", "-DREGISTER_BASE")
_LLVM_OPTIONS = (
    "-cce-aicore-stack-size=0x8000",
    "-cce-aicore-function-stack-size=0x8000",
    "-cce-aicore-record-overflow=false",
    "-cce-aicore-addr-transform",
    "-cce-aicore-dcci-insert-for-scalar=false",
    "-tile-fusion-skip-reduceop-fusion=true",
    "-tile-fusion-skip-legality-check=false",
)
# These are CANN 9.2's flags. Another version may refuse some, so PYPTO_BISHENG_FLAGS replaces them.
_TUNING_FLAGS = (
    "-O3",
    "--cce-auto-sync=off",
    "--cce-disable-kernel-global-attr-check",
    "--enable-pto-tile-fusion",
    *(word for option in _LLVM_OPTIONS for word in ("-mllvm", option)),
)
# A later bisheng takes these, and calls `-xcce` legacy.
_ASC = ("--npu-arch=dav-3510", "-xasc")
_NO_CCE = re.compile(r"error: .*('cce'|-xcce|--cce-aicore-arch|--cce-fatobj-link)")
_PRINT_FLAGS = ("--cce-enable-print", "-D_DEBUG", "-DCCEBlockMaxSize=1048576")
_INCLUDES = (
    "include",
    "include/experiment/runtime",
    "include/experiment/msprof",
    "pkg_inc",
    "pkg_inc/runtime",
    "pkg_inc/runtime/runtime",
    "pkg_inc/profiling",
)


def cann_home() -> Path:
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home:
        raise ToolchainError(f"ASCEND_HOME_PATH is not set. {_SET_UP_CANN}.")
    if not os.path.isdir(home):
        raise ToolchainError(f"CANN's directory, {home}, does not exist. {_SET_UP_CANN}.")
    return Path(home).resolve()


def pto_include() -> Path:
    """The directory that holds PTO-ISA's headers."""
    if chosen := os.environ.get("PYPTO_PTO_INCLUDE"):
        directory = Path(chosen)
    else:
        directory = Path(os.environ.get("ASCEND_TOOLKIT_HOME") or cann_home()) / "include"
    if not (directory / "pto/pto-inst.hpp").is_file():
        raise ToolchainError(
            f"{directory} has no pto/pto-inst.hpp. Use a CANN that includes PTO-ISA, or set "
            "PYPTO_PTO_INCLUDE to PTO-ISA's include directory."
        )
    return directory.resolve()


def bisheng() -> Compiler:
    command = shlex.split(os.environ.get("PYPTO_BISHENG", "")) or ["bisheng"]
    return Compiler.find(command, f"{_SET_UP_CANN}, or set PYPTO_BISHENG.")


@dataclass(frozen=True)
class Toolchain:
    compiler: Compiler
    flags: tuple[str, ...]
    libraries: tuple[str, ...]
    headers_date: int

    @classmethod
    def find(cls) -> Toolchain:
        compiler, home, headers = bisheng(), cann_home(), pto_include()
        chosen = os.environ.get("PYPTO_BISHENG_FLAGS")
        tuning = shlex.split(chosen) if chosen else _TUNING_FLAGS
        includes = dict.fromkeys([headers, *(home / part for part in _INCLUDES)])
        return cls(
            compiler,
            (*_FLAGS, *tuning, *(f"-I{directory}" for directory in includes)),
            (f"-L{home / 'lib64'}", "-lruntime", "-lprofapi", "-lascendcl"),
            (headers / "pto/pto-inst.hpp").stat().st_mtime_ns,
        )


def build_kernel(kernel: Kernel, timeout: float) -> Path:
    """With no toolchain, a binary that any toolchain built from the same source will do."""
    source = generate(kernel)
    # Comments cite line numbers, and moving a kernel within its file must not rebuild it.
    code = re.sub(r"(?m)^ *//.*\n", "", source)
    name = f"{identifier(kernel.name)[:64]}-a5-{cache_key(code, _prelude())}"
    try:
        toolchain = Toolchain.find()
    except ToolchainError as error:
        if prebuilt := any_library(name):
            return prebuilt
        raise ToolchainError(f"{kernel.name} is not in the kernel cache, and {error}") from None

    def build(output: Path) -> None:
        file = output.with_name("kernel.cpp")
        printing = _PRINT_FLAGS if prints(kernel) else ()
        architecture, flags = _architecture(kernel), (*printing, *toolchain.flags, f"-I{CSRC}")
        file.write_text(source)
        while True:
            try:
                arguments = [*architecture, *flags, file, *toolchain.libraries, "-o", output]
                return toolchain.compiler.run(arguments, timeout)
            except CompilerFailed as error:
                if "tile-fusion" in error.output and flags != _without_fusion(flags):
                    flags = _without_fusion(flags)
                elif _NO_CCE.search(error.output) and architecture != _ASC:
                    architecture = _ASC
                    file.write_text(_with_asc_entry(source, kernel))
                else:
                    raise

    return cached_library(name, cache_key(toolchain), build)


def _architecture(kernel: Kernel) -> tuple[str, ...]:
    if kernel.is_mixed:
        return "--cce-aicore-arch=dav-c310", "--cce-fatobj-link", "-xcce"
    is_cube = kernel.programs[0].core is CoreKind.CUBE
    return f"--cce-aicore-arch=dav-c310-{'cube' if is_cube else 'vec'}", "-xcce"


def _without_fusion(flags: tuple[str, ...]) -> tuple[str, ...]:
    """An older bisheng has no tile fusion."""
    dropped = {at for at, flag in enumerate(flags) if "tile-fusion" in flag and flag[:2] != "-I"}
    dropped |= {at - 1 for at in dropped if flags[at - 1] == "-mllvm"}
    return tuple(flag for at, flag in enumerate(flags) if at not in dropped)


def _with_asc_entry(source: str, kernel: Kernel) -> str:
    """Under `-xasc`, the entry says which cores it runs on."""
    cores = "__mix__(1, 2)" if kernel.is_mixed else f"__{kernel.programs[0].core.value}__"
    return re.sub(r"(?m)^__global__ AICORE ", f"__global__ {cores} ", source)


@functools.cache
def _prelude() -> bytes:
    return b"".join(path.read_bytes() for path in sorted((CSRC / "ascend").glob("*.h")))
