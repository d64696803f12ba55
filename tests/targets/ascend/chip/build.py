"""Compiles the host intrinsics, and generated sources against them and PTO-ISA's a5 headers."""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

from targets.ascend.headers import LAUNCH_STUB, clang

from pypto_ops.targets.cache import cache_key, cached_library
from pypto_ops.targets.compiler import CSRC

_INTRINSICS = Path(__file__).parent / "intrinsics"
_SHARED = [_INTRINSICS.parents[1] / name for name in ("keywords.h", "pto_basics.h")]
_CORES = ("__DAV_CUBE__", "__DAV_VEC__")
_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"]
_ENTRY = re.compile(r"^__global__ AICORE void (\w+)", re.M)


def _compile(*arguments, source=None):
    command = [*clang(), *_FLAGS, *map(str, arguments)]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    errors = [line for line in result.stderr.splitlines() if "error" in line]
    assert result.returncode == 0, "\n".join(errors[:10])


def _contents(*paths):
    return [path.read_text() for path in paths]


@functools.cache
def runtime():
    """The intrinsics. They are loaded globally, which is how a kernel's library finds them."""
    sources = sorted(_INTRINSICS.glob("*.cpp"))

    def build(output):
        # As one unit, since reading the standard headers is most of the time.
        unit = "".join(f'#include "{path}"\n' for path in sources)
        options = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared"]
        _compile(*options, "-xc++", "-", "-o", output, source=unit)

    key = cache_key(
        clang(), _FLAGS, _contents(*sources, *_SHARED, *sorted(_INTRINSICS.glob("*.h")))
    )
    library = ctypes.CDLL(str(cached_library("chip", key, build)), os.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


class Builder:
    def __init__(self, include, scratch):
        self._scratch = scratch
        self._flags = ["-O0", "-w", "-fdelayed-template-parsing", "-isystem", include, "-I", CSRC]
        ours = [_INTRINSICS / name for name in ("prelude.h", "intrinsics.h", "operands.h")]
        ours += [*_SHARED, *sorted(CSRC.glob("ascend/*.h"))]
        headers = [*ours, *sorted(include.rglob("*.h*"))]
        self._key = cache_key(clang(), _FLAGS, self._flags[:3], _contents(*headers))
        self._entries = {}

    def entries(self, source):
        """The functions that run the cube core and a vector core, or None where there is none."""
        code = re.sub(r"(?m)^ *//.*\n", "", LAUNCH_STUB.sub("", source))
        if code not in self._entries:
            self._entries[code] = [self._entry(code, c) if c in code else None for c in _CORES]
        return self._entries[code]

    def _entry(self, code, core):
        """Each kind of core has its own library, as the headers differ between the two."""

        def build(output):
            entry = _ENTRY.search(code)[1]
            caller = f'extern "C" void run(const uint64_t* cells) {{ chip::call({entry}, cells); }}'
            options = [*self._flags, f"-D{core}", "-include-pch", self._prelude(core)]
            linking = ["-shared", "-Wl,-Bsymbolic", "-o", output]
            _compile(*options, *linking, "-xc++", "-", source=code + caller)

        runtime()
        library = cached_library("chip-kernel", cache_key(self._key, code, core), build)
        return ctypes.CDLL(str(library)).run

    def _prelude(self, core):
        path = self._scratch / f"{core}.pch"
        if not path.exists():
            options = [*self._flags, f"-D{core}", "-fpch-instantiate-templates"]
            _compile(*options, "-xc++-header", _INTRINSICS / "prelude.h", "-o", path)
        return path
