"""Every pair of dtypes, against conversions that are worked out in exact arithmetic."""

import bisect
import functools
import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from language.test_small_dtypes import values_of
from language.vf.harness import BITS, from_bytes, run, to_bytes

import pypto_ops.language as pl
from pypto_ops.ir.dtypes import integer_range
from pypto_ops.ir.vf.casts import CONVERSIONS

FOUR_BITS = {
    pl.DT_FP4E2M1: [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    pl.DT_FP4E1M2: [0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75],
}
FP8 = (pl.DT_FP8E4M3FN, pl.DT_FP8E5M2)
MODES = ["RINT", "ROUND", "FLOOR", "CEIL", "TRUNC"]


class Conversion(NamedTuple):
    source: pl.DataType
    target: pl.DataType
    layout: int
    mode: str
    saturates: bool

    @property
    def snippet(self):
        return (
            f"r = vf.astype(vf.bit_cast(a, pl.{self.source}), m, pl.{self.target}, "
            f"CastLayout({self.layout}), VFRoundMode.CAST_{self.mode}, "
            f"SaturateMode.{'ON' if self.saturates else 'OFF'})"
        )


def conversions(source, target):
    modes = {pl.DT_HF8: ["ROUND"], pl.DT_FP8E8M0: ["TRUNC"], **dict.fromkeys(FP8, MODES[:1])}
    modes = modes.get(target, MODES + ["ODD"] * ((source, target) == (pl.DT_FP32, pl.DT_FP16)))
    narrow, wide = sorted((source.get_bit(), target.get_bit()))
    is_exact = target.is_float() and target.get_bit() > source.get_bit()
    no_choice = is_exact or target is pl.DT_FP32 or target is pl.DT_FP8E8M0
    no_choice |= (source, target) in ((pl.DT_FP16, pl.DT_INT32), (pl.DT_FP16, pl.DT_BF16))
    options = itertools.product(modes, [False] if no_choice else [False, True])
    return [
        Conversion(source, target, i % (wide // narrow), *option)
        for i, option in enumerate(options, len(source.name))
    ]


PAIRS = [(source, target) for source, targets in CONVERSIONS.items() for target in targets]
EVERY = [conversion for pair in PAIRS for conversion in conversions(*pair)]
QUICK = [(found := conversions(*pair))[i % len(found)] for i, pair in enumerate(PAIRS)]


def decode(data, dtype):
    if dtype.get_bit() == 4:
        codes = np.stack([data & 15, data >> 4], 1).ravel().tolist()
        if dtype is pl.DT_INT4:
            return [code - 16 * (code > 7) for code in codes]
        return [FOUR_BITS[dtype][code & 7] * (-1 if code > 7 else 1) for code in codes]
    if dtype is pl.DT_HF8:
        return values_of(dtype).numpy()[data].tolist()
    return from_bytes(data, dtype).tolist()


@functools.cache
def magnitudes(dtype):
    """The finite ones in order, and for each whether its code is odd."""
    bits = dtype.get_bit()
    codes = np.arange(1 << bits).astype(np.uint16 if bits == 16 else np.uint8)
    values = decode(codes.view(np.uint8), dtype)[:: 2 if bits == 4 else 1]
    found = {abs(x): code % 2 for code, x in enumerate(values) if math.isfinite(x)}
    return sorted(found), found


def neighbours(size, dtype):
    """The magnitudes on both sides of `size`, and whether the lower one is odd."""
    if dtype.is_int() or dtype is pl.DT_FP32:
        step = 1 if dtype.is_int() else 1 << max(int(size).bit_length() - 24, 0)
        return size // step * step, (size // step + 1) * step, size // step % 2
    grid, is_odd = magnitudes(dtype)
    place = max(bisect.bisect(grid, size) - 1, 0)
    above = grid[place + 1] if place + 1 < len(grid) else 2 * grid[-1] - grid[-2]
    if dtype is pl.DT_HF8 and place + 1 == len(grid):
        above = 1.5 * grid[-1]
    return grid[place], above, is_odd[grid[place]]


def rounded(value, dtype, mode):
    size = Fraction(abs(value))
    low, high, is_odd = neighbours(size, dtype)
    excess = 2 * size - Fraction(low) - Fraction(high)
    goes_out = {
        "RINT": excess > 0 or (excess == 0 and is_odd),
        "ROUND": excess >= 0,
        "FLOOR": value < 0,
        "CEIL": value > 0,
        "TRUNC": False,
        "ODD": not is_odd,
    }[mode]
    return (high if goes_out and size != low else low) * (-1 if value < 0 else 1)


def converted(value, conversion):
    source, target, _, mode, saturates = conversion
    if target.is_int():
        span = integer_range(target)
        whole = (
            0 if value != value else value if math.isinf(value) else rounded(value, target, mode)
        )
        if saturates or math.isinf(value) or (source, target) == (pl.DT_INT16, pl.DT_UINT32):
            return min(max(whole, span[0]), span[-1])
        return (whole - span[0]) % (1 << target.get_bit()) + span[0]
    if target is pl.DT_FP32 and source.is_float():
        return value
    saturates |= target in FOUR_BITS
    if value != value:
        return 0 if saturates else value
    if target is pl.DT_FP8E8M0:
        return rounded(min(abs(value), 2.0**127), target, mode)
    result = value if math.isinf(value) else rounded(value, target, mode)
    largest = math.inf if target is pl.DT_FP32 else magnitudes(target)[0][-1]
    if abs(result) <= largest:
        return result
    overflow = math.nan if target is pl.DT_FP8E4M3FN else math.inf
    return math.copysign(largest if saturates else overflow, value)


def expected(data, conversion):
    source, target, layout, _, _ = conversion
    values, result = decode(data[:256], source), [0] * (2048 // target.get_bit())
    if target is pl.DT_FP8E8M0:
        result = [2.0**-127] * 256  # its code of 0
    narrow, wide = sorted((source.get_bit(), target.get_bit()))
    pair = 2 if narrow == 4 else 1
    chosen = np.arange(2048 // narrow).reshape(-1, wide // narrow, pair)[:, layout].ravel().tolist()
    for wide_lane, narrow_lane in enumerate(chosen):
        lanes = (wide_lane, narrow_lane) if source.get_bit() == wide else (narrow_lane, wide_lane)
        if BITS[0, lanes[0] // pair * pair * source.get_bit() // 8]:
            result[lanes[1]] = converted(values[lanes[0]], conversion)
    return result


def inputs_of(dtype):
    """Small values, ties, values of every size, and the special ones."""
    random = np.random.default_rng(2)
    data = random.integers(0, 256, 1024, dtype=np.uint8)
    if dtype.get_bit() < 16:
        return data
    count = 2048 // dtype.get_bit()
    values = random.integers(-30, 30, count) / 4 * 2.0 ** random.choice([0, 0, 5, 9], count)
    if dtype.is_float():
        values[:12] = [math.inf, -math.inf, math.nan, 2049, -257, 1 + 2.0**-11] * 2
        data[:160] = to_bytes(values, dtype)[:160]
    else:
        data[:128] = values.astype(f"i{dtype.get_bit() // 8}").view(np.uint8)[:128]
    return data


def check(directory, chosen, dtype=pl.DT_UINT8):
    inputs = [inputs_of(conversion.source) for conversion in chosen]
    outputs = run(directory, dtype, [conversion.snippet for conversion in chosen], inputs)
    wrong = []
    for conversion, data, output in zip(chosen, inputs, outputs, strict=True):
        pairs = zip(
            decode(output[:256], conversion.target), expected(data, conversion), strict=True
        )
        if mismatches := [(x, y) for x, y in pairs if x != y and (x == x or y == y)]:
            wrong.append((conversion, mismatches[:3]))
    assert wrong == []


def test_each_pair(host_target, tmp_path):
    check(tmp_path, QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(EVERY), 128))
def test_each_option(host_target, tmp_path, first):
    check(tmp_path, EVERY[first : first + 128])
