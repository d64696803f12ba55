"""Calls a compiled kernel. ctypes releases the GIL for as long as it runs."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from pypto_ops._torch import EXTENSION_FILE
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.nodes import Param
from pypto_ops.ir.ops.debug import prints
from pypto_ops.ir.trace import Fault, Garbage, Leeway, Legend, Tables, Trace
from pypto_ops.targets.base import EMPTY_ADDRESS, Packed, Place
from pypto_ops.targets.host.printing import print_callback, raise_print_failure

_PYTHON_FUNCTIONS = ("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch")
# Part of torch's stable C interface. It runs on torch's own threads, so needs no OpenMP of ours.
_PARALLEL_FOR = ctypes.CDLL(EXTENSION_FILE).torch_parallel_for
_FUNCTIONS = [_PARALLEL_FOR, *(getattr(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS)]
_HOST = (ctypes.c_void_p * len(_FUNCTIONS))(*(ctypes.cast(f, ctypes.c_void_p) for f in _FUNCTIONS))
# OpenMP's threads do not survive a fork, and it would wait for them for ever.
os.register_at_fork(after_in_child=lambda: _HOST.__setitem__(0, None))

_FAULT = struct.Struct("iiiiq256s3P")
_FAULT_KINDS = ("invalid", "out-of-bounds", "deadlock", "limit", "trap")
_NO_SLOT = -1
_PREPARED = struct.Struct("QQQQq")  # of `launch.h`
_LAUNCH_ROW = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)
)
_NEW_TRACE_ARGUMENTS = (
    ctypes.c_char_p,
    ctypes.c_int64,
    ctypes.c_bool,
    ctypes.c_int64,
    ctypes.c_int,
)


class _Table(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_int64))


class HostExecutable:
    def __init__(self, legend: Legend, library: ctypes.CDLL):
        self.legend = legend
        params = legend.kernel.params
        others = [param for param in params if param not in legend.pointers]
        self._pointer_positions = [params.index(param) for param in legend.pointers]
        self._scalar_positions = [params.index(param) for param in others]
        self._has_arrays = any(param.length for param in others)
        layout = "q" + "QQQ" * len(legend.pointers) + "".join(map(_cell_format, others))
        self._pack = struct.Struct(layout).pack
        self._library = library
        self._kernel = ctypes.addressof(ctypes.c_char.in_dll(library, "pypto_kernel"))
        self._launch = library.pypto_launch
        self._launch.argtypes = (ctypes.c_void_p,) * 5
        self._print = print_callback(legend) if prints(legend.kernel) else None
        self._launch.restype = ctypes.c_void_p
        self._launch_row = _LAUNCH_ROW(("pypto_launch_row", library))

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        cells = self._cells(values, block_dim)
        if fault := self._launch(self._kernel, cells, _HOST, None, self._print):
            self.raise_fault(fault)

    def launch_row(self, executables: Sequence[HostExecutable], address: int) -> None:
        started = ctypes.c_int64()
        if fault := self._launch_row(address, len(executables), started):
            executables[started.value - 1].raise_fault(fault)

    def pack(
        self, values: Sequence[Any], block_dim: int, places: dict[int, Place | None]
    ) -> Packed:
        cells, patches = [block_dim], []
        for position in self._pointer_positions:
            if place := places.get(position):
                patches += [(_PREPARED.size + 8 * (len(cells) + i), place.slot) for i in range(3)]
                cells += (place.start, place.begin, place.end)
            else:
                cells += (EMPTY_ADDRESS if position in places else 0,) * 3
        return Packed(self._prepared(cells, values), patches)

    def raise_fault(self, address: int) -> None:
        raise self.legend.error(_read_fault(address))

    def prepare(
        self, values: Sequence[Any], block_dim: int, places: dict[int, tuple[int, int]]
    ) -> bytes:
        """A launch whose tensors are yet to be given, for `run_plan.cpp`.

        `places` gives, by a pointer's position, its slot in the plan and an offset in bytes.
        """
        pointers = [places.get(position, (_NO_SLOT, 0)) for position in self._pointer_positions]
        arguments = [cell for slot, offset in pointers for cell in (slot + 1, offset, 0)]
        return self._prepared([block_dim, *arguments], values)

    def _prepared(self, first_cells: list[int], values: Sequence[Any]) -> bytes:
        cells = self._pack(*first_cells, *self._scalars(values))
        printer = ctypes.cast(self._print, ctypes.c_void_p).value if self._print else 0
        launch = ctypes.cast(self._launch, ctypes.c_void_p).value
        head = launch, self._kernel, ctypes.addressof(_HOST), printer, len(cells) // 8
        return _PREPARED.pack(*head) + cells

    def plan_runner(self, table: tuple[Any, ...]) -> Callable[..., Any]:
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
        return signature(("pypto_plan_runner", self._library))(table)

    def _cells(self, values: Sequence[Any], block_dim: int) -> bytes:
        cells = [block_dim]
        for position in self._pointer_positions:
            tensor = values[position]
            if tensor is None:
                cells += (0, 0, 0)
            elif not (data := tensor.data_ptr()):
                cells += (EMPTY_ADDRESS,) * 3
            else:
                storage = tensor.untyped_storage()
                begin = storage.data_ptr()
                cells += (data, begin, begin + storage.nbytes())
        return self._pack(*cells, *self._scalars(values))

    def _scalars(self, values: Sequence[Any]) -> list[Any]:
        scalars = [values[position] for position in self._scalar_positions]
        if self._has_arrays:
            return [x for item in scalars for x in (item if isinstance(item, list) else [item])]
        return scalars

    def trace(
        self,
        values: Sequence[Any],
        block_dim: int,
        garbage: Garbage,
        most_mebibytes: int,
        leeway: Leeway,
        on_threads: bool = False,
    ) -> Trace:
        """Runs a kernel that was generated for tracing.

        `on_threads` is for blocks that neither meet nor print. A fault then leaves no rows, and the
        outputs in any state: see `csrc/host/trace/block_traces.h`.
        """
        record = _Record(self._library, garbage, most_mebibytes, leeway)
        if on_threads:
            self._library.pypto_use_threads(record.handle)
        cells = self._cells(values, block_dim)
        printer = None if garbage.is_rerun else self._print  # a second run has nothing new to say
        address = self._launch(self._kernel, cells, _HOST, record.handle, printer)
        fault = _read_fault(address) if address else None
        if fault and fault.kind == "limit":  # nothing will read the record, and it may be huge
            record = _Record(self._library, garbage, most_mebibytes, leeway)
        tables = Tables._make(map(record.table, range(len(Tables._fields))))
        return Trace(self.legend, block_dim, tables, fault, record.overshoots())


class _Record:
    """The engine's `Trace`. It lives as long as any of its tables, which are not copied."""

    def __init__(self, library: ctypes.CDLL, garbage: Garbage, most_mebibytes: int, leeway: Leeway):
        self._library = library
        library.pypto_new_trace.argtypes = _NEW_TRACE_ARGUMENTS
        library.pypto_new_trace.restype = ctypes.c_void_p
        library.pypto_trace_table.restype = _Table
        pattern, fills_stale, _, delay = garbage
        self.handle = ctypes.c_void_p(
            library.pypto_new_trace(pattern, len(pattern), fills_stale, most_mebibytes, leeway)
        )
        weakref.finalize(self, library.pypto_delete_trace, self.handle).atexit = False
        if delay:
            event, tile, usual = delay
            number = ctypes.c_int64
            library.pypto_delay_garbage(
                self.handle, number(event), number(tile), usual, number(len(usual))
            )

    def table(self, which: int) -> np.ndarray:
        table = self._library.pypto_trace_table(self.handle, which)
        if not table.bytes:
            return np.zeros(0, np.int64)
        interface = {"shape": (table.bytes // 8,), "typestr": "=i8", "data": (table.data, True)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))

    def overshoots(self) -> tuple[Fault, ...]:
        table = self._library.pypto_trace_table(self.handle, len(Tables._fields))
        return tuple(_read_fault(table.data + at) for at in range(0, table.bytes, _FAULT.size))


def _read_fault(address: int) -> Fault:
    """If it was Python that stopped the launch, this raises Python's exception."""
    kind, argument, site, shape_site, block, text, *error = _FAULT.unpack(
        ctypes.string_at(address, _FAULT.size)
    )
    if any(error):
        ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, error))  # and so raises it
    raise_print_failure()
    message = text.partition(b"\0")[0].decode()
    return Fault(_FAULT_KINDS[kind], argument, site, shape_site, block, message)


def _cell_format(param: Param) -> str:
    code = "d" if param.type is DataType.FP32 else "Q" if param.type is DataType.UINT64 else "q"
    return code * (param.length or 1)
