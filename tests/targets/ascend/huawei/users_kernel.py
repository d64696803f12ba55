"""A kernel as a user writes it, which is Huawei's object where their package is installed."""

import pypto_pro.language as pl


@pl.jit
def twice(x: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32], out: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32]):
    row_type = pl.TileType(shape=[1, 64], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
    ring = pl.make_tile_group(type=row_type, addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx(), x.shape[0], pl.get_block_num()):
            tile = ring.next()
            pl.load(tile, x, [row, 0])
            pl.add(tile, tile, tile)
            pl.store(out, tile, [row, 0])
