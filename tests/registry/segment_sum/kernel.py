"""out[segments[i]] += x[i], for rows of fp32."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.share import my_share

WIDTH = 256


@dataclass
class SegmentTiling:
    rows: int
    cols: int
    count: int


@pl.jit()
def segment_sum(
    x: pl.Ptr[pl.DT_FP32],
    segments: pl.Ptr[pl.DT_INT32],
    out: pl.Ptr[pl.DT_FP32],
    tiling: SegmentTiling,
):
    xs = pl.make_tensor(x, [tiling.rows, tiling.cols])
    segment_of = pl.make_tensor(segments, [1, tiling.rows])
    sums = pl.make_tensor(out, [tiling.count, tiling.cols])
    chunk = pl.TileType(shape=[1, WIDTH], dtype=pl.DT_FP32, valid_shape=[-1, -1])
    ring = pl.make_tile_group(type=chunk, depth=2)

    with pl.section_vector():
        first, end = my_share(tiling.rows)
        for row in pl.range(first, end):
            segment = pl.getval(segment_of, row)
            if segment >= 0 and segment < tiling.count:
                for col in pl.range(0, tiling.cols, WIDTH):
                    tile = ring.next()
                    pl.set_validshape(tile, [1, pl.min(WIDTH, tiling.cols - col)])
                    pl.load(tile, xs, [row, col])
                    pl.store(sums, tile, [segment, col], atomic=pl.AtomicType.AtomicAdd)
