"""Small tiles, and inputs whose products are exact."""

import torch

import pypto_ops.language as pl

S = pl.MemorySpace
Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]


def tile(space, slot, shape=(32, 32), dtype=pl.DT_FP32, address=None, valid=None, **options):
    """`slot` is the tile's mutex id. Unless an address is given, slots lie 4 KiB apart."""
    kind = pl.TileType(shape, dtype, space, **options)
    place = slot * 0x1000 if address is None else address
    result = pl.make_tile_group(type=kind, addrs=place, mutex_ids=[slot]).current()
    if valid is not None:
        pl.set_validshape(result, valid)
    return result


def whole(*shape, dtype=torch.float32, most=9):
    return torch.randint(-most, most + 1, shape).to(dtype)
