"""Profiles one kernel with single and with double buffers. Give a path to draw both as an SVG."""

import sys
from collections.abc import Callable

import torch

import pypto_ops
import pypto_ops.language as pl

Matrix = pl.Tensor[[pl.DYNAMIC, 128], pl.DT_FP32]


def make_kernel(name: str, slots: int) -> Callable[..., None]:
    @pl.jit(name=name)
    def exponentiate(x: Matrix, out: Matrix) -> None:
        chunk = pl.TileType(shape=[64, 128], dtype=pl.DT_FP32)
        inputs = pl.make_tile_group(type=chunk, addrs=0, mutex_ids=[0, 1][:slots])
        outputs = pl.make_tile_group(type=chunk, addrs=0x10000, mutex_ids=[2, 3][:slots])
        with pl.section_vector():
            for row in pl.range(0, x.shape[0], 64):
                source, result = inputs.next(), outputs.next()
                pl.load(source, x, [row, 0])
                pl.exp(result, source)
                pl.store(out, result, [row, 0])

    return exponentiate


if __name__ == "__main__":
    x, out = torch.randn(512, 128), torch.empty(512, 128)
    with pypto_ops.profile() as profile:
        make_kernel("single-buffered", 1)(x, out)
        make_kernel("double-buffered", 2)(x, out)
    print(profile)
    if len(sys.argv) > 1:
        profile.export_svg(sys.argv[1])
