"""A run of vector ops as one loop gives, bit for bit, what the ops give one by one in `sim`."""

import pytest
import torch
from support import poisoned, randn
from targets.host.tiles import S, tile

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.runtime.torch_dtypes import FROM_TORCH


def loop_tile(slot, dtype, valid, shape=(8, 160)):
    return tile(S.Vec, slot, shape, dtype, slot * 0x2000, valid)


def convert(out, src):
    if out.dtype == src.dtype:
        pl.move(out, src, [0, 0])
    else:
        pl.cast(out, src, mode=pl.RoundMode.CAST_RINT)


def make_kernel(dtype):
    Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], dtype]

    @pl.jit()
    def kernel(x: Matrix, y: Matrix, out: Matrix, narrowed: pl.DT_INT64):
        rows, cols = x.shape
        a = loop_tile(0, dtype, x.shape)
        b = loop_tile(1, dtype, x.shape)
        result = loop_tile(2, dtype, x.shape)
        wide = loop_tile(3, pl.DT_FP32, x.shape)
        other = loop_tile(4, pl.DT_FP32, [rows, cols - narrowed])
        column = loop_tile(5, dtype, [rows, 1], [16, 1])
        line = loop_tile(6, dtype, [1, cols], [1, 160])
        with pl.section_vector():
            pl.load(a, x, [0, 0])
            pl.load(column, y, [0, 0])
            pl.mul(a, a, 1.1)
            pl.load(b, y, [0, 0])
            pl.load(line, y, [0, 0])
            pl.add(a, a, b)
            pl.expand_sub(a, a, column)
            pl.expand_max(a, a, line, dim=1)
            convert(wide, a)
            pl.expands(other, 2.0)
            pl.mul(wide, wide, wide)
            pl.add(wide, wide, 0.3)
            pl.rsqrt(wide, wide)
            convert(result, wide)
            pl.store(out, result, [0, 0])

    return kernel


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_run_rounds_as_its_ops_do(dtype):
    kernel = make_kernel(FROM_TORCH[dtype])
    for shape, narrowed in [((8, 160), 0), ((3, 149), 0), ((1, 1), 0), ((5, 70), 3)]:
        x, y = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
        outs = [poisoned(*shape, dtype=dtype) for _ in range(2)]
        for target, out in zip(("cpu", "sim"), outs, strict=True):
            with pypto_ops.target(target):
                kernel(x, y, out, narrowed)
        assert torch.equal(*outs)
        before = (x * torch.tensor(1.1, dtype=dtype) + y - y[:, :1]).maximum(y[:1])
        torch.testing.assert_close(outs[0], (before.double() ** 2 + 0.3).rsqrt().to(dtype))
    assert pypto_ops.emit(kernel, x, y, out, 0, target="cpu").count("open_loop") == 1


@pl.jit()
def masked_sums(
    sums: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_INT32],
    keep: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_UINT8],
    out: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
):
    whole, flags = loop_tile(0, pl.DT_INT32, out.shape), loop_tile(1, pl.DT_UINT8, out.shape)
    value, bits = loop_tile(2, pl.DT_FP32, out.shape), loop_tile(3, pl.DT_UINT8, out.shape)
    scratch = loop_tile(4, pl.DT_FP32, out.shape)
    with pl.section_vector():
        pl.load(whole, sums, [0, 0])
        pl.load(flags, keep, [0, 0])
        pl.cast(value, whole, mode=pl.RoundMode.CAST_RINT)
        pl.gt(bits, flags, 127)
        pl.select(value, bits, value, 0.5, scratch)
        pl.store(out, value, [0, 0])


@pytest.mark.parametrize("shape", [(8, 160), (3, 149), (1, 1)])
def test_a_run_reads_integers(shape):
    sums = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    keep, out = torch.randint(0, 256, shape, dtype=torch.uint8), poisoned(*shape)
    with pypto_ops.target("cpu"):
        masked_sums(sums, keep, out)
    assert torch.equal(out, torch.where(keep > 127, sums.float(), 0.5))
    assert pypto_ops.emit(masked_sums, sums, keep, out, target="cpu").count("IntAsFloat<") >= 2


def make_exponential(dtype):
    @pl.jit()
    def kernel(x: pl.Tensor[[8, 160], pl.DT_FP32], out: pl.Tensor[[8, 160], dtype]):
        wide, result = loop_tile(0, pl.DT_FP32, x.shape), loop_tile(1, dtype, x.shape)
        with pl.section_vector():
            pl.load(wide, x, [0, 0])
            pl.exp(wide, wide)
            convert(result, wide)
            pl.store(out, result, [0, 0])

    return kernel


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_extreme_element_changes_no_other(dtype):
    """Vectors of ordinary values take a quicker way through `exp`, and into bf16."""
    kernel = make_exponential(FROM_TORCH[dtype])

    def run(x):
        with pypto_ops.target("cpu"):
            kernel(x, out := poisoned(8, 160, dtype=dtype))
        return out

    x = torch.linspace(-86, 86, 8 * 160).view(8, 160)
    plain = run(x)
    torch.testing.assert_close(
        plain, x.double().exp().to(dtype), atol=0, rtol=torch.finfo(dtype).eps
    )
    for extreme in (-torch.inf, -200, -95, -87.5, 88.5, 90, torch.inf, torch.nan):
        mixed = x.clone()
        mixed[:, 11::16] = extreme
        expected = plain.clone()
        expected[:, 11::16] = torch.tensor(extreme, dtype=torch.float64).exp()
        result = run(mixed)
        assert torch.equal(result[mixed == x], plain[mixed == x])
        close = {"atol": 2**-149, "rtol": torch.finfo(dtype).eps, "equal_nan": True}
        torch.testing.assert_close(result, expected, **close)


def make_row_reduction(function, dtype):
    Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], dtype]

    @pl.jit()
    def kernel(x: Matrix, out: Matrix):
        rows = x.shape[0]
        values = loop_tile(0, dtype, x.shape, [40, 160])
        scratch = loop_tile(4, dtype, x.shape, [40, 160])
        kind = pl.TileType([48, 1], dtype, layout=pl.DN)
        column = pl.make_tile_group(type=kind, addrs=0x10000, mutex_ids=[8]).current()
        pl.set_validshape(column, [rows, 1])
        with pl.section_vector():
            pl.load(values, x, [0, 0])
            pl.mul(values, values, 2.0)
            function(column, values, scratch)
            pl.store(out, column, [0, 0])

    return kernel


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("function", "reference"),
    [(pl.row_sum, torch.sum), (pl.row_max, torch.amax), (pl.row_min, torch.amin)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rows_reduce_alike_in_a_group_and_alone(function, reference, dtype, monkeypatch):
    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "0")  # so that `sim` runs the tile op
    kernel = make_row_reduction(function, FROM_TORCH[dtype])

    def run(x, target="cpu"):
        with pypto_ops.target(target):
            kernel(x, out := poisoned(len(x), 1, dtype=dtype))
        return out

    for cols in (1, 3, 64, 149):
        x = randn(37, cols, dtype=dtype)
        for row, extreme in enumerate([torch.nan, torch.inf, -torch.inf, torch.nan] * 4):
            x[2 * row + 3, 11 * row % cols] = extreme
        x[::3] = 0 * randn(13, cols)  # zeros of both signs
        result, expected = run(x), reference(2 * x.double(), 1, True).to(dtype)
        torch.testing.assert_close(result, expected, equal_nan=True)
        for other in (run(x, "sim"), torch.cat([run(row) for row in x.split(1)])):
            assert torch.equal(result.view(torch.uint8), other.view(torch.uint8))
    assert "RowResults<" in pypto_ops.emit(kernel, x, result, target="cpu")


def test_a_run_can_end_in_several_reductions():
    Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]

    @pl.jit()
    def kernel(x: Matrix, out: Matrix):
        a = loop_tile(0, x.dtype, x.shape)
        b = loop_tile(1, x.dtype, x.shape)
        scratch = loop_tile(2, x.dtype, [1, 8])
        kind = pl.TileType([8, 1], pl.DT_FP32, layout=pl.DN)
        columns = pl.make_tile_group(type=kind, addrs=0x8000, mutex_ids=[4, 5])
        with pl.section_vector():
            pl.load(a, x, [0, 0])
            pl.mul(a, a, 1.0)
            pl.mul(b, a, a)
            pl.maximum(columns[0], a, scratch, dim=0)
            pl.sum(columns[1], b, scratch, dim=0)
            pl.store(out, columns[0], [0, 0])
            pl.store(out, columns[1], [8, 0])

    x, out = torch.randint(-99, 99, (8, 149)).float(), poisoned(16, 1)
    kernel(x, out)
    assert torch.equal(out[:, 0], torch.cat([x.amax(1), x.square().sum(1)]))
    assert pypto_ops.emit(kernel, x, out, target="cpu").count(".flush(") == 2


def test_a_branch_does_not_part_a_run_from_its_reduction():
    Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]

    @pl.jit()
    def kernel(x: Matrix, out: Matrix, negates: pl.DT_INT64):
        a, scratch = loop_tile(0, x.dtype, x.shape), loop_tile(1, x.dtype, x.shape)
        kind = pl.TileType([8, 1], pl.DT_FP32, layout=pl.DN)
        column = pl.make_tile_group(type=kind, depth=1).current()
        with pl.section_vector():
            pl.load(a, x, [0, 0])
            pl.add(a, a, 3.0)
            if negates == 1:
                pl.mul(a, a, -1.0)
            pl.set_validshape(column, [x.shape[0], 1])
            pl.maximum(column, a, scratch, dim=0)
            pl.store(out, column, [0, 0])

    x = randn(7, 149)
    for negates, sign in [(0, 1), (1, -1)]:
        out = poisoned(7, 1)
        kernel(x, out, negates)
        assert torch.equal(out, (sign * (x + 3)).amax(1, keepdim=True))
    source = pypto_ops.emit(kernel, x, out, 0, target="cpu")
    assert source.count("open_loop") == source.count(".flush(") == 2
