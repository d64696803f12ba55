"""The last, partial vector of a row has all of its elements, and touches no byte beyond them."""

import ctypes
import mmap

import pytest
import torch
from targets.host.tiles import S, tile

import pypto_ops.language as pl
from pypto_ops.runtime.torch_dtypes import FROM_TORCH

pytestmark = pytest.mark.usefixtures("instruction_set")
WIDTH = 128


def before_a_forbidden_page(values):
    """A copy of `values`, such that an access past its end kills the process."""
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    end = ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(end, mmap.PAGESIZE, 0) == 0
    last = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE]
    return last.view(values.dtype).view(values.shape).copy_(values)


def row_of(dtype):
    return pl.Tensor[[1, pl.DYNAMIC], dtype]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.bfloat16, torch.float32])
def test_elements(dtype):
    element = FROM_TORCH[dtype]
    Row = row_of(element)

    @pl.jit()
    def double(x: Row, out: Row):
        values = tile(S.Vec, 0, [1, WIDTH], element, valid=x.shape)
        with pl.section_vector():
            pl.load(values, x, [0, 0])
            pl.add(values, values, values)
            pl.store(out, values, [0, 0])

    for length in range(1, WIDTH):
        x = torch.arange(1, length + 1).to(dtype)[None]
        out = before_a_forbidden_page(torch.full_like(x, 111))
        double(before_a_forbidden_page(x), out)
        assert torch.equal(out, 2 * x), length


def test_the_bytes_of_a_mask():
    Bytes, Floats = row_of(pl.DT_UINT8), row_of(pl.DT_FP32)

    @pl.jit()
    def masked(keep: Bytes, x: Floats, out: Floats):
        flags = tile(S.Vec, 0, [1, WIDTH], pl.DT_UINT8, valid=x.shape)
        bits = tile(S.Vec, 1, [1, WIDTH], pl.DT_UINT8, valid=[1, WIDTH // 8])
        values = tile(S.Vec, 2, [1, WIDTH], pl.DT_FP32, valid=x.shape)
        scratch = tile(S.Vec, 3, [1, WIDTH], pl.DT_FP32, valid=x.shape)
        with pl.section_vector():
            pl.load(flags, keep, [0, 0])
            pl.load(values, x, [0, 0])
            pl.ne(bits, flags, 0)
            pl.select(values, bits, values, -1.0, scratch)
            pl.store(out, values, [0, 0])

    for length in range(1, WIDTH):
        keep, x = 100 * torch.randint(3, (1, length), dtype=torch.uint8), torch.rand(1, length)
        out = before_a_forbidden_page(torch.full_like(x, torch.nan))
        masked(before_a_forbidden_page(keep), before_a_forbidden_page(x), out)
        assert torch.equal(out, x.where(keep != 0, -1)), length
