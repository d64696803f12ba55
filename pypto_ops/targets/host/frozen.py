"""Packs weights once, for the GEMMs that run inside `using`.

`csrc/host/gemm/common/frozen.h` is the engine's side of this.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from pypto_ops.targets.host.toolchain import build_engine, host_compiler

_RECORD = struct.Struct("QqqqqqqQ")


@dataclass(frozen=True, eq=False)
class PackedWeight:
    record: bytes
    address: int  # the engine recognizes the weight by this
    source: torch.Tensor  # kept alive, so that no other weight can get the same address
    packed: torch.Tensor


class Packer:
    """Packs for the instruction set that was chosen when the packer was made."""

    def __init__(self) -> None:
        self.engine_path = build_engine(host_compiler())
        self._engine = ctypes.CDLL(str(self.engine_path))
        self._engine.pypto_frozen_bytes.restype = ctypes.c_int64
        self._engine.pypto_freeze.restype = ctypes.c_bool
        self._engine.pypto_use_frozen.argtypes = (ctypes.c_char_p, ctypes.c_int64)

    def pack(self, weight: torch.Tensor, for_amx: bool = False) -> PackedWeight:
        """`weight` is a [K, N] float matrix that is contiguous, or whose transpose is."""
        kind = weight.element_size(), weight.dtype is torch.bfloat16
        fields = weight.data_ptr(), *kind, *weight.shape, not weight.is_contiguous(), for_amx
        size = self._engine.pypto_frozen_bytes(_RECORD.pack(*fields, 0))
        packed = torch.zeros(size, dtype=torch.uint8, device="cpu")
        record = _RECORD.pack(*fields, packed.data_ptr())
        if not self._engine.pypto_freeze(record):
            raise MemoryError(f"cannot pack a weight of shape {list(weight.shape)}")
        return PackedWeight(record, weight.data_ptr(), weight.detach(), packed)

    @contextlib.contextmanager
    def using(self, weights: Sequence[PackedWeight]) -> Iterator[None]:
        """Lets this thread use `weights`. On exit none are in use, even if nested."""
        records = b"".join([weight.record for weight in weights])
        self._engine.pypto_use_frozen(records, len(weights))
        try:
            yield
        finally:
            self._engine.pypto_use_frozen(None, 0)
