import sys

import pytest
import torch
from expecttest import assert_expected_inline

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.cli import main

Matrix = pl.Tensor[[pl.DYNAMIC, 48], pl.DT_FP16]


@pl.jit()
def doubled(x: Matrix, out: Matrix):
    ring = pl.make_tile_group(type=pl.TileType([8, 48], pl.DT_FP16), addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        for row in pl.range(8 * pl.get_block_idx(), x.shape[0], 8 * pl.get_block_num()):
            rows = ring.next()
            pl.set_validshape(rows, [pl.min(8, x.shape[0] - row), 48])
            pl.load(rows, x, [row, 0])
            pl.add(rows, rows, rows)
            pl.store(out, rows, [row, 0])


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def test_a_ring_is_one_value_and_a_valid_shape_a_mask(no_triton):
    x = torch.empty(100, 48, dtype=torch.float16, device="meta")
    assert_expected_inline(
        pypto_ops.emit(doubled[None, 2], x, x, target="triton"),
        """\
import triton
import triton.language as tl


@triton.jit
def doubled_kernel(
    x_1,
    out_1,
    blocks_1,
    x_shape_0_1,
    PRECISION: tl.constexpr,
):
    blocks_1 = tl.cast(blocks_1, tl.int64)
    x_shape_0_1 = tl.cast(x_shape_0_1, tl.int64)
    block_1 = tl.program_id(0).to(tl.int64)
    n_1 = block_1 * 8
    n_2 = blocks_1 * 8
    for i_1 in tl.range(n_1, x_shape_0_1, n_2):
        row_1 = tl.cast(i_1, tl.int64)
        pointer_1 = x_1.to(tl.pointer_type(tl.float16))
        n_3 = row_1 * 48
        row_2 = tl.arange(0, 8)[:, None]
        col_1 = tl.arange(0, 64)[None, :]
        steps_1 = row_2 * 48 + col_1
        n_4 = x_shape_0_1 - row_1
        n_5 = tl.minimum(8, n_4)
        n_6 = n_5.to(tl.int32)
        inside_1 = row_2 < n_6
        inside_2 = col_1 < 48
        ring_1 = tl.load(pointer_1 + n_3 + steps_1, inside_1 & inside_2, 0.0)
        ring_2 = (ring_1.to(tl.float32) + ring_1.to(tl.float32)).to(tl.float16)
        pointer_2 = out_1.to(tl.pointer_type(tl.float16))
        tl.store(pointer_2 + n_3 + steps_1, ring_2, inside_1 & inside_2)
        tl.debug_barrier()
""",
    )


def test_the_command_writes_python(no_triton, tmp_path):
    assert main(["emit", "--target", "triton", "-o", str(tmp_path), "matmul"]) == 0
    sources = [path.read_text() for path in tmp_path.glob("matmul_*.py")]
    assert len(sources) >= 12
    for source in sources:
        compile(source, "emitted", "exec")
        assert source.count("dot(") == 1


def test_a_launch_says_how_to_get_triton(no_triton):
    x = torch.empty(100, 48, dtype=torch.float16)
    with pypto_ops.target("triton"), pytest.raises(pypto_ops.ToolchainError, match="pip install"):
        doubled(x, x)
