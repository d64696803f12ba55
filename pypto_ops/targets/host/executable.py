"""Calls a compiled kernel. ctypes releases the GIL for as long as it runs."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch

from pypto_ops.errors import LaunchError
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.nodes import Kernel, Param, Stmt
from pypto_ops.targets.host.codegen import pointer_params

# Part of torch's stable C interface. It runs on torch's own threads, so needs no OpenMP of ours.
_PARALLEL_FOR = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


class _Fault(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int),
        ("argument", ctypes.c_int),
        ("site", ctypes.c_int),
        ("block", ctypes.c_int64),
        ("message", ctypes.c_char * 256),
    )


class HostExecutable:
    def __init__(self, kernel: Kernel, sites: list[Stmt], library: ctypes.CDLL):
        self._name = kernel.name
        self._sites = sites
        self._pointers = pointer_params(kernel)
        others = [param for param in kernel.params if param not in self._pointers]
        self._pointer_positions = [kernel.params.index(param) for param in self._pointers]
        self._scalar_positions = [kernel.params.index(param) for param in others]
        self._has_arrays = any(param.length for param in others)
        layout = "q" + "QQQ" * len(self._pointers) + "".join(map(_cell_format, others))
        self._pack = struct.Struct(layout).pack
        self._kernel = ctypes.addressof(ctypes.c_char.in_dll(library, "pypto_kernel"))
        self._launch = library.pypto_launch
        self._launch.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        self._launch.restype = ctypes.c_void_p

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        cells = [block_dim]
        for position in self._pointer_positions:
            tensor = values[position]
            if tensor is None or not (data := tensor.data_ptr()):
                cells += (0, 0, 0)
            else:
                storage = tensor.untyped_storage()
                begin = storage.data_ptr()
                cells += (data, begin, begin + storage.nbytes())
        scalars = [values[position] for position in self._scalar_positions]
        if self._has_arrays:
            scalars = [x for item in scalars for x in (item if isinstance(item, list) else [item])]
        if fault := self._launch(self._kernel, self._pack(*cells, *scalars), _PARALLEL_FOR):
            raise self._error(_Fault.from_address(fault))

    def _error(self, fault: _Fault) -> LaunchError:
        text = f"{self._name}, block {fault.block}: "
        if fault.argument >= 0:
            text += f"argument {self._pointers[fault.argument].name}: "
        text += fault.message.decode()
        if fault.site >= 0:
            location = self._sites[fault.site].location
            text = f"{location}: {text}\n{location.excerpt()}"
        return LaunchError(text)


def _cell_format(param: Param) -> str:
    code = "d" if param.type is DataType.FP32 else "Q" if param.type is DataType.UINT64 else "q"
    return code * (param.length or 1)
