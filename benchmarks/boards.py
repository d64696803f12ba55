"""The cost model's estimates beside times that others have published for an Ascend 950."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from board_kernels import gemm, narrow_copy, row_kernel, weight_stream

import pypto_ops


class Published(NamedTuple):
    work: str
    microseconds: float
    run: Callable[[], None]
    chip: str = "950PR"
    l2: str = "warm"  # since a benchmark repeats its launch

    def estimate(self) -> float:
        # The boards ran each tile op by itself.
        unfused = mock.patch.dict(os.environ, PYPTO_VECTOR_FUSION="0")
        with unfused, pypto_ops.findings("off"), pypto_ops.profile(self.chip, self.l2) as profile:
            self.run()
        return profile.microseconds


def _rows(name: str, rows: int, cols: int, blocks: int, launches: int = 1) -> None:
    x, kernel = torch.ones(rows, cols), row_kernel(name, 8, cols)
    for _ in range(launches):
        kernel[None, blocks](x, x[:1], torch.empty_like(x))


def _gemm(is_mx: bool, m: int, k: int, n: int) -> None:
    dtype = torch.float8_e5m2 if is_mx else torch.float16
    operands = (torch.zeros(rows, k, dtype=dtype) for rows in (m, n))
    scales = (torch.ones(rows, k // 64, 2, dtype=torch.float8_e8m0fnu) for rows in (m, n))
    out = torch.empty(m, n, dtype=torch.bfloat16 if is_mx else dtype)
    gemm(is_mx, grid_rows=4)[None, 32](*operands, *scales, out)


def _stream(megabytes: float, run: int) -> None:
    cols = 28 * 128 * 2
    rows = round(megabytes * 1e6 / (2 * cols) / 512) * 512
    weight_stream(run)[None, 28](torch.zeros(rows, cols, dtype=torch.bfloat16))


def _narrow_rows() -> None:
    x = torch.ones(1024 * 976, 2, dtype=torch.bfloat16)
    narrow_copy(2)[None, 56](x, torch.empty_like(x))


def published() -> Iterator[Published]:
    """The products are from pto-isa's `kernels/manual/a5`, and the rest from pypto-gym's notes."""
    product = partial(_gemm, False, 5504, 6144, 1536)
    yield Published("fp16 product, 5504 x 6144 x 1536", 323.2, product, "950PR_9589", "cold")
    for size, time in [(2048, 38.3), (4096, 187.9), (6144, 602.0), (8192, 1474.9)]:
        product = partial(_gemm, True, size, size, size)
        yield Published(f"MXFP8 product, {size} cubed", time, product, "950PR_9589", "cold")
    for name, cols, time in [
        ("affine", 1024, 14.7),
        ("rms_norm", 1024, 18.0),
        ("softmax", 1024, 31.8),
        ("layer_norm", 512, 23.6),
    ]:
        work = f"{name}, fp32 8192 x {cols}, on 32 blocks"
        yield Published(work, time, partial(_rows, name, 8192, cols, 32))
    for rows, time in [(4096, 5.87), (13056, 32.3), (32768, 217.0)]:
        work = f"copy, {rows * 8192 // 10**6} MB in all"
        yield Published(work, time, partial(_rows, "copy", rows, 1024, 56))
    yield Published("copy, a million rows of 4 bytes", 68.3, _narrow_rows)
    yield Published("64 launches on 4096 elements", 136.7, partial(_rows, "affine", 8, 512, 1, 64))
    for size, time in [(125, 72), (234, 139), (604, 351)]:
        yield Published(f"reading {size} MB", time, partial(_stream, size, 128), l2="cold")
    yield Published(
        "reading 125 MB in runs of 128 bytes", 125, partial(_stream, 125, 64), l2="cold"
    )


def table() -> Iterator[str]:
    yield "| Work | Board (us) | Estimate (us) | Error |"
    yield "|---|--:|--:|--:|"
    for case in published():
        time = case.estimate()
        error = time / case.microseconds - 1
        yield f"| {case.work} | {case.microseconds:.1f} | {time:.1f} | {error:+.0%} |"


if __name__ == "__main__":
    for line in table():
        print(line, flush=True)
