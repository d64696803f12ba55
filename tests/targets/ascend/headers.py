"""Type-checks generated sources against PTO-ISA's a5 headers, with clang in place of bisheng."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from pypto_ops.targets.compiler import CSRC

_UNDECLARED = re.compile(r"^(\S+):(\d+):(\d+): error: use of undeclared identifier '(\w+)'", re.M)
LAUNCH_STUB = re.compile(r"^struct PyptoArguments.*", re.M | re.S)
_CANN_HEADER = re.compile(r'^#include "simt_api/.*', re.M)  # <cmath> stands in for it
# clang warns of a deprecated function only where the caller is not one too, as a SIMT one is not.
_ONLY_FOR_THE_CORE = """
#include <pto/pto-inst.hpp>
#undef AICORE
#define AICORE __attribute__((deprecated("a SIMT function cannot call it")))
"""
_FLAGS = ["-std=c++17", "-fsyntax-only", "-fdelayed-template-parsing", "-ferror-limit=0"]


def clang():
    return shlex.split(os.environ.get("PYPTO_TEST_CLANG", "clang++"))


class HeaderCheck:
    def __init__(self, include):
        self._include = include
        self._intrinsics = {}

    def errors(self, *sources):
        """What clang reports, on either kind of core. Warnings in our own code count too."""
        parts = [_ONLY_FOR_THE_CORE, "#define PYPTO_SIMT", '#include "ascend/kernel.h"']
        for i, source in enumerate(sources):
            device_code = _CANN_HEADER.sub("", LAUNCH_STUB.sub("", source))
            parts.append(
                re.sub(
                    r"\b(run_cube|run_vector|\w+_kernel|threads_\d+)(?=[(>])",
                    rf"\1_{i}",
                    device_code,
                )
            )
        unit = "\n".join(parts)
        cores = [core for core in ("__DAV_CUBE__", "__DAV_VEC__") if core in unit]
        return "".join(self._compile(unit, core) for core in cores)

    def _compile(self, unit, core):
        while True:
            stand_in = Path(__file__).with_name("intrinsics.h")
            command = [*clang(), *_FLAGS, f"-D{core}", "-isystem", self._include, "-I", CSRC]
            command += ["-Wall", "-Wextra", "-Wno-unused", "-Wno-unused-parameter"]
            text = "\n".join([f'#include "{stand_in}"', *self._intrinsics.values(), unit])
            result = subprocess.run(
                [*command, "-xc++", "-"], input=text, capture_output=True, text=True, timeout=600
            )
            if not self._declare_intrinsics(result.stderr):
                return result.stderr or f"exit status {result.returncode}" * (
                    result.returncode != 0
                )

    def _declare_intrinsics(self, report):
        """Names that the headers use undeclared are the compiler's. Returns whether any are new."""
        known = len(self._intrinsics)
        for file, line, column, name in _UNDECLARED.findall(report):
            if Path(file).is_relative_to(self._include):
                text = Path(file).read_text().splitlines()[int(line) - 1]
                is_called = text[int(column) - 1 + len(name) :].startswith("(")
                function = f"template <class... T> Anything {name}(T&&...);"
                self._intrinsics.setdefault(
                    name, function if is_called else f"constexpr int {name} = 0;"
                )
        return len(self._intrinsics) > known
