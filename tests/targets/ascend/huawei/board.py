"""Stands for bisheng and the device under Huawei's own `pypto_pro`.

Huawei's launch stub is compiled for the host. It calls back here with what it would give the
kernel, and the kernel's C++ then runs on the host intrinsics.
"""

import ctypes
import re
import struct
import sys
from pathlib import Path

from targets.ascend.chip.build import runtime
from targets.ascend.chip.target import BrokenRuleError

from pypto_ops.ir.rules import CONTROL_AT_START

HERE = Path(__file__).parent
_CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
)
_INCLUDE = re.compile(r'#include "(.+)"')
_PRINTING = "#include <pypto_tprint.h>"  # no kernel here prints
# Huawei's kernels count on finding the special registers at their defaults.
_ENTRY_BODY = re.compile(r"^__global__ .*\n\{", re.M)
_RESET = rf"\g<0> pypto::reset_core({CONTROL_AT_START}u);"
_BUILTINS = (HERE / "builtins.h").read_text()


class Board:
    def __init__(self, builder, monkeypatch):
        self.builder = builder
        self.sources = []  # of each launch
        self.launches = []  # the block count, the stream's handle and the arguments' cells
        self._tensors, self._errors = [], []
        self._callback = _CALLBACK(self._on_launch)
        monkeypatch.setenv("FAKE_CALLBACK", hex(ctypes.cast(self._callback, ctypes.c_void_p).value))

        jit = sys.modules["pypto_pro.runtime.jit"]
        to_ctypes, launch = jit._args_to_ctypes, jit._launch

        def note_tensors(args, specs):
            self._tensors = [x for x in args if hasattr(x, "untyped_storage")]
            return to_ctypes(args, specs)

        def launch_or_raise(*args):
            launch(*args)
            if self._errors:
                raise self._errors.pop()

        monkeypatch.setattr(jit, "_args_to_ctypes", note_tensors)
        monkeypatch.setattr(jit, "_launch", launch_or_raise)

    def _on_launch(self, file, block_dim, stream, cells, count):
        try:
            self.sources.append(_with_includes(Path(file.decode())).partition('extern "C"')[0])
            self.launches.append(
                (block_dim, stream or 0, (ctypes.c_uint64 * count).from_address(cells)[:])
            )
            if self.builder:
                self._run(self.sources[-1], block_dim, ctypes.c_void_p(cells))
        except Exception as error:  # it cannot pass through the stub
            self._errors.append(error)

    def _run(self, source, block_dim, cells):
        storages = [x.untyped_storage() for x in self._tensors]
        spans = [[x.data_ptr(), x.data_ptr() + len(x)] for x in storages]
        # A vector core reads TilingData in whole 32-byte blocks.
        if "Tiling" in source:
            spans[-1][1] += -len(storages[-1]) % 32
        bounds = b"".join(struct.pack("PP", *span) for span in spans)
        code = _ENTRY_BODY.sub(_RESET, source.replace(_PRINTING, ""))
        cube, vector = self.builder.entries(_BUILTINS + code)
        if failure := runtime().launch(block_dim, cube, vector, cells, bounds, len(spans)):
            raise BrokenRuleError(failure.decode())


def _with_includes(file):
    return _INCLUDE.sub(lambda x: _with_includes(file.with_name(x[1])), file.read_text())
