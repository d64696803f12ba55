import pytest
import torch
from support import assert_refused, poisoned, randn

import pypto_ops
import pypto_ops.language as pl

Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]


@pl.simt.function
def scaled(value, factor):
    return value * factor


@pl.simt.function(max_threads=256)
def scatter_transposed(out, tile: pl.Tile[[8, 16], pl.DT_FP32], factor):
    thread = pl.simt.thread_idx()
    row, col = thread.y + thread.z * pl.simt.block_dim().y, thread.x
    if row >= tile.valid_shape[0] or col >= tile.valid_shape[1]:
        return
    out[col, row * pl.simt.grid_dim().x + pl.simt.block_idx().x] = scaled(tile[row, col], factor)


@pl.jit()
def transposes(x: Matrix, out: Matrix):
    tiles = pl.make_tile_group(type=pl.TileType([8, 16], pl.DT_FP32), addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        tile = tiles.next()
        pl.set_validshape(tile, x.shape)
        pl.load(tile, x, [0, 0])
        factor = pl.get_block_idx() + 1
        pl.simt.launch(scatter_transposed, threads=(16, 4, 2), args=(out, tile, factor))


def check_transposes():
    x, out = randn(7, 13), poisoned(13, 14)
    transposes[2](x, out)
    assert torch.equal(out, torch.stack([x.T, 2 * x.T], dim=-1).flatten(1))


def test_threads_reach_tiles_and_tensors(host_target):
    check_transposes()


@pl.simt.function(max_threads=8)
def copy_from(x, distance):
    thread = pl.simt.linear_thread_idx()
    x[0, thread] = x[0, thread + distance]


@pl.jit()
def shifts(x: Matrix, distance: pl.DT_INT64):
    with pl.section_vector():
        copy_from[8](x, distance)
        copy_from[4](x, 4)


def test_threads_of_one_launch_race_and_those_of_two_do_not():
    x = torch.arange(16.0).view(1, 16)
    with pypto_ops.target("sim"):
        shifts(x, 8)
        assert x[0, :8].tolist() == [12, 13, 14, 15] * 2
        with pytest.raises(pypto_ops.SanitizerError, match="threads run in any order"):
            shifts(torch.arange(16.0).view(1, 16), 1)


def test_mistakes_are_refused():
    @pl.simt.function(max_threads=8)
    def synchronizes():
        pl.system.bar_all()  # <-

    @pl.jit()
    def runs_an_op():
        with pl.section_vector():
            synchronizes[8]()

    @pl.jit()
    def too_many():
        with pl.section_vector():
            synchronizes[3, 3]()  # <-

    @pl.jit()
    def outside():
        pl.simt.thread_idx()  # <-

    assert_refused(runs_an_op, match="cannot run bar_all")
    assert_refused(too_many, match="takes 8 threads, got 9")
    assert_refused(outside, match="only inside")
