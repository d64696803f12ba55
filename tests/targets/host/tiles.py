"""Small fp32 tiles, and inputs whose products are exact."""

import torch

import pypto_ops.language as pl

S = pl.MemorySpace
Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]


def tile(space, slot, shape=(32, 32), **options):
    kind = pl.TileType(shape, pl.DT_FP32, space, **options)
    return pl.make_tile_group(type=kind, addrs=slot * 0x1000, mutex_ids=[slot]).current()


def whole(*shape):
    return torch.randint(-9, 9, shape).float()
