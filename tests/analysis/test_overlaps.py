import pytest
import torch
from mistakes import Matrix, vec
from support import poisoned, randn

import pypto_ops
import pypto_ops.language as pl


@pytest.fixture(autouse=True)
def simulated():
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        yield


@pytest.mark.parametrize(("source_at", "result_at"), [(0, 0x800), (0x20, 0)])
def test_two_tiles(source_at, result_at):
    @pl.jit()
    def negate(x: Matrix, out: Matrix):
        source, result = vec(source_at, [0]).current(), vec(result_at, [1]).current()
        with pl.section_vector():
            pl.load(source, x, [0, 0])
            pl.neg(result, source)
            pl.store(out, result, [0, 0])

    with pytest.raises(pypto_ops.SanitizerError, match="result partly overlaps the source source"):
        negate(randn(16, 64), poisoned(16, 64))


@pl.jit()
def add_a_slice(x: Matrix, row: pl.DT_INT64, col: pl.DT_INT64):
    whole = vec(0, [0]).current()
    with pl.section_vector():
        pl.load(whole, x, [0, 0])
        corner = whole[:8, :32]
        pl.add(corner, whole[row : row + 8, col : col + 32], corner)
        pl.store(x, whole, [0, 0])


@pytest.mark.parametrize(("row", "col"), [(0, 0), (8, 0), (0, 32), (4, 32)])
def test_slices_that_coincide_or_interleave(row, col):
    x = randn(16, 64)
    expected = x[:8, :32] + x[row : row + 8, col : col + 32]
    add_a_slice(x, row, col)
    assert torch.equal(x[:8, :32], expected)


@pytest.mark.parametrize(("row", "col"), [(7, 0), (0, 24)])
def test_slices_that_overlap(row, col):
    with pytest.raises(pypto_ops.SanitizerError, match="partly overlaps"):
        add_a_slice(randn(16, 64), row, col)


def test_a_cast_in_place_may_narrow_but_not_widen():
    @pl.jit()
    def kernel(x: Matrix, widens: pl.DT_BOOL):
        wide = vec(0, [0]).current()
        kind = pl.TileType([16, 64], pl.DT_FP16)
        narrow = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0]).current()
        with pl.section_vector():
            pl.load(wide, x, [0, 0])
            pl.cast(narrow, wide)
            if widens:
                pl.cast(wide, narrow)

    kernel(randn(16, 64), False)
    with pytest.raises(pypto_ops.SanitizerError, match="wide partly overlaps the source narrow"):
        kernel(randn(16, 64), True)


def test_a_transpose_cannot_work_in_place():
    @pl.jit()
    def kernel(x: Matrix):
        tile = vec(0, [0], shape=[64, 64]).current()
        with pl.section_vector():
            pl.load(tile, x, [0, 0])
            pl.transpose(tile, tile)
            pl.store(x, tile, [0, 0])

    with pytest.raises(pypto_ops.SanitizerError, match="partly overlaps"):
        kernel(randn(64, 64))
