"""Queues a compiled kernel on a torch_npu stream. Nothing here waits for the device."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pypto_ops.errors import LaunchError, LaunchTypeError, ToolchainError
from pypto_ops.ir.dtypes import SIGNED, UNSIGNED, DataType
from pypto_ops.ir.nodes import Kernel, Param
from pypto_ops.ir.ops.sync import synchronizes_blocks
from pypto_ops.targets.ascend.codegen import is_address
from pypto_ops.targets.ascend.device import get_platform_info, limiting_core, npu, torch_npu
from pypto_ops.targets.base import EMPTY_ADDRESS, Packed, PackedValues, Place

_FORMATS = dict(zip((*SIGNED, *UNSIGNED, DataType.FP32, DataType.BOOL), "bhiqBHIQf?", strict=True))
_ARRAY_DTYPES = {
    DataType.INT64: torch.int64,
    DataType.FP32: torch.float32,
    DataType.BOOL: torch.bool,
}


class AscendExecutable:
    def __init__(self, kernel: Kernel, library: Path):
        self._name = kernel.name
        self._most_blocks = _most_blocks(kernel)
        self._addresses = [i for i, param in enumerate(kernel.params) if is_address(param)]
        types = {i: kernel.params[i].type for i in self._addresses}
        self._uploads = {i: _ARRAY_DTYPES[t] for i, t in types.items() if isinstance(t, DataType)}
        self._captured: list[torch.Tensor] = []
        self._has_arrays = any(param.length for param in kernel.params)
        # With native alignment, as the stub's PyptoArguments has.
        formats = list(map(_format, kernel.params))
        self._pack = struct.Struct("@" + "".join(formats)).pack
        self._offsets = {i: struct.calcsize(f"@{''.join(formats[:i])}0P") for i in self._addresses}
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise ToolchainError(
                f"cannot load {kernel.name}: {error}. Source CANN's set_env.sh first."
            ) from error
        self._launch = self._library.pypto_launch
        self._launch.argtypes = (ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        if block_dim > self._most_blocks:
            raise LaunchError(
                f"{self._name}: its blocks wait for each other, so block_dim cannot exceed the "
                f"{self._most_blocks} that run at once, got {block_dim}"
            )
        if isinstance(values, PackedValues) and values.cells:
            status = self._launch(block_dim, values.stream_handle, values.cells)
        else:
            status = self._pack_and_launch(list(values), block_dim, stream)
        if status:
            self._library.aclGetRecentErrMsg.restype = ctypes.c_char_p
            reason = (self._library.aclGetRecentErrMsg() or b"").decode(errors="replace")
            raise LaunchError(
                f"{self._name}: CANN's runtime refused the launch with error {status}. {reason}"
            )

    def pack(
        self, values: Sequence[Any], block_dim: int, places: dict[int, Place | None]
    ) -> Packed | None:
        if self._uploads:
            return None
        cells = list(values)
        for i in self._addresses:
            place = places.get(i)
            cells[i] = place.start if place else EMPTY_ADDRESS if i in places else 0
        patches = [(self._offsets[i], place.slot) for i, place in places.items() if place]
        return Packed(self._packed(cells), patches)

    def _packed(self, cells: list[Any]) -> bytes:
        if self._has_arrays:
            cells = [x for cell in cells for x in (cell if type(cell) is list else [cell])]
        try:
            return self._pack(*cells)
        except OverflowError:  # newer Pythons refuse to round a float to infinity
            return self._pack(*(ctypes.c_float(x).value if type(x) is float else x for x in cells))

    def _pack_and_launch(self, cells: list[Any], block_dim: int, stream: Any) -> int:
        tensors = [cells[i] for i in self._addresses if isinstance(cells[i], torch.Tensor)]
        device = launch_device(self._name, tensors, stream)
        with npu().device(device.index):
            if stream is not None:
                # Without this, the allocator would reuse a temporary once the stream that made it
                # had finished.
                for tensor in tensors:
                    tensor.record_stream(stream)
            for i, dtype in self._uploads.items():
                cells[i] = self._upload(cells[i], dtype, device, stream)
                tensors.append(cells[i])
            for i in self._addresses:
                cells[i] = 0 if cells[i] is None else cells[i].data_ptr() or EMPTY_ADDRESS
            # Reading the handle drains torch_npu's task queue, so it comes after the last torch op
            # and is never kept. Otherwise this launch could overtake the ops that make its inputs.
            if stream is None:
                handle = torch_npu()._C._npu_getCurrentRawStream(device.index)
            else:
                handle = stream.npu_stream
            return self._launch(block_dim, handle, self._packed(cells))

    def _upload(
        self, items: list[Any], dtype: torch.dtype, device: torch.device, stream: Any
    ) -> Any:
        """Copies through pinned memory, since any other copy would wait for the stream."""
        staged = torch.tensor(items, dtype=dtype, device="cpu").pin_memory()
        with npu().stream(stream):
            if npu().is_current_stream_capturing():
                self._captured.append(staged)  # each replay of the graph copies it again
            return staged.to(device, non_blocking=True)


def launch_device(name: str, tensors: list[torch.Tensor], stream: Any) -> torch.device:
    if stream is None:
        return tensors[0].device if tensors else torch.device("npu", npu().current_device())
    if not isinstance(stream, npu().Stream):
        raise LaunchTypeError(
            f"{name}: the stream must be None or a torch.npu.Stream, got {stream!r}"
        )
    if tensors and tensors[0].device != stream.device:
        raise LaunchError(
            f"{name}: the stream is on {stream.device}, but the tensors are on {tensors[0].device}"
        )
    return stream.device


def _most_blocks(kernel: Kernel) -> float:
    if not synchronizes_blocks(kernel):
        return math.inf
    return get_platform_info().cores(limiting_core(kernel))


def _format(param: Param) -> str:
    if is_address(param):
        return "P"
    assert isinstance(param.type, DataType)
    return _FORMATS[param.type] * (param.length or 1)
