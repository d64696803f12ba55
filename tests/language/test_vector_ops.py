"""Each vector op against PyTorch, over a valid shape that ends inside a vector."""

import math

import pytest
import torch
from support import poisoned, tile

import pypto_ops.language as pl
from pypto_ops.runtime.torch_dtypes import FROM_TORCH

pytestmark = pytest.mark.usefixtures("instruction_set")
ROWS, COLS = 5, 83
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 6e-8, 65504.0, -104.0, 88.5]


def partial_tile(slot, dtype, shape=(8, 96), valid=(ROWS, COLS), **options):
    return tile(slot, shape, dtype, addr=slot * 0x4000, valid_shape=valid, **options)


def run(body, x, y, out_dtype, layers):
    """`body(out, a, b, result)` stores each of its results to a layer of `out`."""
    dtype, result_dtype = FROM_TORCH[x.dtype], FROM_TORCH[out_dtype]

    @pl.jit()
    def kernel(
        x: pl.Tensor[[...], dtype], y: pl.Tensor[[...], dtype], out: pl.Tensor[[...], result_dtype]
    ):
        with pl.section_vector():
            a, b = partial_tile(0, dtype), partial_tile(1, dtype)
            pl.load(a, x, [0, 0])
            pl.load(b, y, [0, 0])
            body(out, a, b, partial_tile(2, result_dtype))

    out = poisoned(layers, ROWS, COLS, dtype=out_dtype)
    kernel(x, y, out)
    return out


def sample(dtype, specials=True):
    if not dtype.is_floating_point:
        return (
            torch.randint(1, 100, (ROWS, COLS)).mul(torch.randn(ROWS, COLS).sign()).long().to(dtype)
        )
    x = 4 * torch.randn(ROWS * COLS)
    if specials:
        x[torch.randperm(len(x))[: len(SPECIALS)]] = torch.tensor(SPECIALS)
    return x.view(ROWS, COLS).to(dtype)


def each(out, layer, functions, result, *operands):
    if functions:
        functions[0](result, *operands)
        pl.store(out, result, [layer, 0, 0])
        each(out, layer + 1, functions[1:], result, *operands)


def assert_close(out, expected, ulps=0):
    info = torch.finfo(out.dtype) if out.dtype.is_floating_point else None
    rtol, atol = (ulps * info.eps, ulps * info.tiny * info.eps) if info else (0, 0)
    torch.testing.assert_close(
        out, torch.stack(expected).to(out.dtype), rtol=rtol, atol=atol, equal_nan=True
    )


INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, *INTEGERS])
def test_binary(dtype):
    names = ["add", "sub", "mul", "maximum", "minimum"]
    if dtype not in (torch.bfloat16, torch.int8, torch.uint8):
        names.append("div")
    functions = [getattr(pl, name) for name in names]

    def body(out, a, b, result):
        each(out, 0, functions, result, a, b)
        each(out, len(functions), functions, result, a, 3)

    x, y = sample(dtype), sample(dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    rounding = {} if dtype.is_floating_point else {"rounding_mode": "trunc"}
    expected = [
        getattr(torch, name)(x.to(wide), second.to(wide), **(rounding if name == "div" else {}))
        for second in (y, torch.tensor(3))
        for name in names
    ]
    assert_close(run(body, x, y, dtype, len(expected)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unary(dtype):
    names = ["abs", "neg", "relu", "exp", "log", "sqrt", "rsqrt", "recip"]
    functions = [getattr(pl, name) for name in names]

    def body(out, a, b, result):
        each(out, 0, functions, result, a)

    x = sample(dtype)
    expected = [getattr(torch, name.replace("recip", "reciprocal"))(x.double()) for name in names]
    assert_close(run(body, x, x, dtype, len(names)), expected, ulps=1.5)


def choose(comparison, result, a, b):
    mask = partial_tile(3, pl.DT_UINT8)
    comparison(mask, a, b)
    pl.select(result, mask, a, -7, partial_tile(4, pl.DT_UINT8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_compare_and_select(dtype):
    names = ["eq", "ne", "lt", "le", "gt", "ge"]
    comparisons = [getattr(pl, name) for name in names]

    def body(out, a, b, result, layer=0):
        if layer < len(comparisons):
            choose(comparisons[layer], result, a, b)
            pl.store(out, result, [layer, 0, 0])
            body(out, a, b, result, layer + 1)

    x = sample(dtype)
    y = torch.where(torch.rand(x.shape) < 0.3, x, sample(dtype))
    expected = [torch.where(getattr(torch, name)(x, y), x, -7) for name in names]
    assert_close(run(body, x, y, dtype, len(names)), expected)


MODES = [pl.RoundMode[f"CAST_{name}"] for name in ("RINT", "ROUND", "FLOOR", "CEIL", "TRUNC")]


def cast_in_each_mode(out, a, b, result, layer=0):
    if layer < len(MODES):
        pl.cast(result, a, mode=MODES[layer])
        pl.store(out, result, [layer, 0, 0])
        cast_in_each_mode(out, a, b, result, layer + 1)


def rounded(x):
    return [x.round(), x.sign() * (x.abs() + 0.5).floor(), x.floor(), x.ceil(), x.trunc()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_floats_in_each_mode(dtype):
    unit = torch.finfo(dtype).eps  # the spacing between 1 and 2
    x = (1 + unit * torch.randint(0, 400, (ROWS, COLS)) / 4) * torch.randn(ROWS, COLS).sign()
    x[0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    out = run(cast_in_each_mode, x, x, dtype, len(MODES))
    assert_close(out, [value * unit for value in rounded(x.double() / unit)])


def test_floats_saturate_as_integers():
    x = torch.randint(-600, 600, (ROWS, COLS)) / 4
    out = run(cast_in_each_mode, x, x, torch.int8, len(MODES))
    assert_close(out, [value.clamp(-128, 127) for value in rounded(x.double())])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_survives_a_round_trip_and_ties_go_to_even(dtype):
    narrow = FROM_TORCH[dtype]

    @pl.jit()
    def kernel(
        x: pl.Tensor[[...], narrow],
        wide: pl.Tensor[[...], pl.DT_FP32],
        out: pl.Tensor[[...], narrow],
    ):
        with pl.section_vector():
            a, b = (
                partial_tile(0, narrow, [1, 4096], None),
                partial_tile(1, pl.DT_FP32, [1, 4096], None),
            )
            for i in pl.range(0, 65536, 4096):
                pl.load(a, x, [i])
                pl.cast(b, a)
                pl.store(wide, b, [0, i])
                pl.load(b, wide, [1, i])
                pl.cast(a, b, mode=pl.RoundMode.CAST_RINT)
                pl.store(out, a, [i])

    x = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)
    ties = ((x.double() + x.roll(1).double()) / 2).float()
    wide, out = torch.stack([poisoned(65536), ties]), poisoned(65536, dtype=dtype)
    kernel(x, wide, out)
    assert_close(wide[:1], [x])
    assert_close(out[None], [ties])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
@pytest.mark.parametrize("dim", [0, 1])
def test_reduce_then_expand(dtype, dim):
    shape, valid = ([1, 96], [1, COLS]) if dim else ([16, 1], [ROWS, 1])

    def body(out, a, b, result):
        line, scratch = partial_tile(3, a.dtype, shape, valid), partial_tile(4, a.dtype)
        pl.sum(line, a, scratch, dim=dim)
        pl.expand_sub(result, b, line, dim=dim)
        pl.store(out, result, [0, 0, 0])
        pl.maximum(line, a, scratch, dim=dim)
        pl.expand_mul(result, b, line, dim=dim)
        pl.store(out, result, [1, 0, 0])
        pl.minimum(line, a, scratch, dim=dim)
        pl.expand_max(result, b, line, dim=dim)
        pl.store(out, result, [2, 0, 0])

    x, y = (sample(dtype, specials=False).double().round() for _ in range(2))
    along = {"dim": 1 - dim, "keepdim": True}
    expected = [y - x.sum(**along), y * x.amax(**along), y.maximum(x.amin(**along))]
    assert_close(run(body, x.to(dtype), y.to(dtype), dtype, 3), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_transpose(dtype):
    element = FROM_TORCH[dtype]

    @pl.jit()
    def kernel(x: pl.Tensor[[...], element], out: pl.Tensor[[...], element]):
        with pl.section_vector():
            a, b = (
                partial_tile(0, element, [32, 64], [19, 37]),
                partial_tile(1, element, [64, 32], [37, 19]),
            )
            pl.load(a, x, [0, 0])
            pl.transpose(b, a)
            pl.store(out, b, [0, 0])

    x, out = (20 * torch.randn(19, 37)).to(dtype), poisoned(37, 19, dtype=dtype)
    kernel(x, out)
    assert torch.equal(out, x.t())


def test_fill_index_and_fillpad():
    @pl.jit()
    def kernel(out: pl.Tensor[[2, 16], pl.DT_INT32]):
        with pl.section_vector():
            indices = partial_tile(0, pl.DT_INT32, [1, 8], [1, 3])
            padded = partial_tile(1, pl.DT_INT32, [2, 16], None, pad=pl.TilePad.min)
            pl.fill_index(indices, 5)
            pl.fillpad(padded, indices, mode=pl.FillPadMode.EXPAND)
            pl.store(out, padded, [0, 0])

    out = poisoned(2, 16, dtype=torch.int32)
    kernel(out)
    assert out.flatten().tolist() == [5, 6, 7] + [-(2**31)] * 29


@pytest.mark.parametrize(
    ("source", "dtype", "mode", "values", "expected"),
    [
        (torch.uint8, torch.float16, "CAST_NONE", [0, 1, 128, 255], [0, 1, 128, 255]),
        (torch.int8, torch.float16, "CAST_NONE", [-128, -1, 0, 127], [-128, -1, 0, 127]),
        (torch.float16, torch.uint8, "CAST_RINT", [-3, 2.5, 254.75, 999], [0, 2, 255, 255]),
        (torch.float32, torch.int64, "CAST_TRUNC", [-2.75, 2**40, 2**63, -math.inf, math.nan], [-2, 2**40, 2**63 - 1, -(2**63), 0]),
        (torch.int64, torch.float32, "CAST_RINT", [-7, 2**24 + 1, 2**60 + 2**36 + 1], [-7, 2**24, 2**60 + 2**37]),
    ],
)  # fmt: skip
def test_casts_between_integers_and_floats(source, dtype, mode, values, expected):
    before, after, mode = FROM_TORCH[source], FROM_TORCH[dtype], pl.RoundMode[mode]

    @pl.jit()
    def kernel(x: pl.Tensor[[...], before], out: pl.Tensor[[...], after]):
        with pl.section_vector():
            a = partial_tile(0, before, [8, 64], [5, 37])
            b = partial_tile(1, after, [8, 64], [5, 37])
            pl.load(a, x, [0, 0])
            pl.cast(b, a, mode=mode)
            pl.store(out, b, [0, 0])

    picks, out = torch.randint(len(values), (5, 37)), poisoned(5, 37, dtype=dtype)
    kernel(torch.tensor(values, dtype=source)[picks], out)
    assert torch.equal(out, torch.tensor(expected, dtype=dtype)[picks])


def test_a_cast_from_fp32_to_fp32_rounds_to_whole_numbers():
    x = torch.randint(-600, 600, (ROWS, COLS)) / 4
    assert_close(run(cast_in_each_mode, x, x, torch.float32, len(MODES)), rounded(x.double()))
