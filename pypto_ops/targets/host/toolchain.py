"""Builds the host engine, once per machine, and kernels against it."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pypto_ops.errors import ToolchainError
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.names import identifier
from pypto_ops.locks import new_lock
from pypto_ops.targets.cache import cache_key, cached_library
from pypto_ops.targets.compiler import CSRC, Compiler

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512_bf16", "avx512_vnni")
# Best first, each with the features that it needs, as Linux names them.
INSTRUCTION_SETS = {
    "amx": (*_AVX512_BF16, "amx_tile", "amx_bf16", "amx_int8"),
    "avx512_bf16": _AVX512_BF16,
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}

_FLAGS = ("-std=c++17", "-fPIC", "-fwrapv", "-fno-strict-aliasing")
# Vectors are explicit. Those that the compiler forms from scalar fields only stall on forwarding.
_ENGINE_FLAGS = (
    "-O2",
    "-fno-tree-slp-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-semantic-interposition",
)
# A kernel's arithmetic must round as it is written.
_KERNEL_FLAGS = ("-O1", "-ffp-contract=off")
# Vector functions and SIMT are a fifth of the build, which waits for a kernel that uses them.
_EXTRA_HEADERS = ("registers", "threads")
# A library's files are compiled in a few units, since their headers take longer than most of them.
_UNITS = 4
_SLOW_TO_COMPILE = ("vector", "reduce", "vector_products", "few_rows")
_ENGINE_TIMEOUT = 1800
_building_engine = new_lock()


@functools.cache
def available_instruction_sets() -> list[str]:
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needs in INSTRUCTION_SETS.items() if features.issuperset(needs)]


def instruction_set() -> str:
    available = available_instruction_sets()
    chosen = os.environ.get("PYPTO_CPU_ISA") or available[0]
    if chosen not in available:
        raise ToolchainError(
            f"PYPTO_CPU_ISA is {chosen!r}, but this CPU has {', '.join(available)}"
        )
    return chosen


def widens(dtype: DataType) -> bool:
    """Whether a product converts these elements to 32 bits, for lack of dot products."""
    feature = {DataType.BF16: "avx512_bf16", DataType.INT8: "avx512_vnni"}.get(dtype)
    return dtype is not DataType.FP32 and feature not in INSTRUCTION_SETS[instruction_set()]


def uses_amx(dtype: DataType) -> bool:
    """Whether products of these elements run on the matrix unit, unless they are small."""
    suits = dtype in (DataType.FP32, DataType.FP16, DataType.BF16, DataType.INT8)
    return suits and instruction_set() == "amx"


def feature_flags(name: str) -> list[str]:
    return [
        "-m" + feature.replace("_", "-" if feature.startswith("amx") else "")
        for feature in INSTRUCTION_SETS[name]
    ]


def host_compiler() -> Compiler:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    return Compiler.find(command, "The cpu target needs a C++17 compiler: install g++, or set CXX.")


def build_kernel(name: str, source: str, timeout: float) -> ctypes.CDLL:
    compiler = host_compiler()
    libraries = [build_engine(compiler)]
    if any(f'#include "host/{header}.h"' in source for header in _EXTRA_HEADERS):
        libraries.append(_build_library("extras", compiler, _extra_files(), libraries))

    def build(output: Path) -> None:
        file = output.with_name("kernel.cpp")
        file.write_text(source)
        flags = (*_FLAGS, *_KERNEL_FLAGS, *feature_flags(instruction_set()), "-shared")
        # The entry points are the engine's, so even a kernel that calls none of it is linked to it.
        compiler.run(
            [*flags, "-I", CSRC, file, "-Wl,--no-as-needed", *libraries, "-o", output], timeout
        )

    # The library refers to the engine by its path, which covers the compiler, csrc and the CPU.
    key = cache_key(source, str(libraries[0]), _KERNEL_FLAGS)
    return ctypes.CDLL(str(cached_library(identifier(name)[:64], key, build)))


def build_engine(compiler: Compiler) -> Path:
    files = set((CSRC / "host").glob("*.cpp")) - _extra_files()
    return _build_library("engine", compiler, files, [])


def _extra_files() -> set[Path]:
    return {*(CSRC / "host").glob("register_*.cpp"), CSRC / "host" / "threads.cpp"}


def _build_library(name: str, compiler: Compiler, files: set[Path], needed: list[Path]) -> Path:
    isa = instruction_set()
    flags = (*_FLAGS, *_ENGINE_FLAGS, *feature_flags(isa))

    def build(output: Path) -> None:
        def compile_together(unit: list[Path]) -> Path:
            source = output.with_name(unit[0].name)
            source.write_text("".join(f'#include "host/{file.name}"\n' for file in unit))
            result = source.with_suffix(".o")
            compiler.run([*flags, "-I", CSRC, "-c", source, "-o", result], _ENGINE_TIMEOUT)
            return result

        ordered = sorted(files, key=lambda file: (file.stem not in _SLOW_TO_COMPILE, file))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_together, (ordered[i::_UNITS] for i in range(_UNITS))))
        linked: list[str | Path] = ["-shared", "-Wl,-Bsymbolic", *objects, *needed]
        compiler.run([*linked, "-o", output], _ENGINE_TIMEOUT)

    key = cache_key(_engine_sources(), compiler.identity, flags, platform.machine(), needed)
    try:
        with _building_engine:
            return cached_library(f"{name}-{isa}", key, build)
    except ToolchainError as error:
        choices = ", ".join(available_instruction_sets())
        raise ToolchainError(
            f"{error}\nIf the compiler is too old for {isa}, set CXX to a newer one, "
            f"or PYPTO_CPU_ISA to a later choice among {choices}."
        ) from None


@functools.cache
def _engine_sources() -> str:
    files = sorted((CSRC / "host").iterdir())
    return cache_key([(file.name, file.read_bytes()) for file in files])
