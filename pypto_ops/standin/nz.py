"""The NZ layout of a tensor in global memory: `[..., M, N]` is stored as `[..., N/C0, M, C0]`."""

from __future__ import annotations

import torch

from pypto_ops.errors import LaunchError

_FRACTAL_ROWS = 16
_C0_BYTES = 32


class NzLayout:
    """Reorders a whole storage between rows and fractals. Each direction makes a copy."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype):
        c0 = _C0_BYTES // dtype.itemsize
        if len(shape) < 2 or shape[-2] % _FRACTAL_ROWS or shape[-1] % c0:
            raise LaunchError(
                f"the stand-in does not pad: the last two sizes of an NZ tensor of {dtype} must be "
                f"multiples of {_FRACTAL_ROWS} and {c0}, got {list(shape)}"
            )
        self._matrices = shape[:-2].numel()
        self._rows = shape[-2]
        self._strips = shape[-1] // c0

    def pack(self, rows: torch.UntypedStorage) -> torch.Tensor:
        return self._swap(rows, self._rows, self._strips)

    def unpack(self, fractals: torch.UntypedStorage) -> torch.Tensor:
        return self._swap(fractals, self._strips, self._rows)

    def _swap(self, storage: torch.UntypedStorage, outer: int, inner: int) -> torch.Tensor:
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        blocks = data.view(self._matrices, outer, inner, _C0_BYTES)
        return blocks.transpose(1, 2).clone(memory_format=torch.contiguous_format)
