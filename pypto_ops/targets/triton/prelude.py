"""The functions that generated kernels call. Triton reads annotations, so most have none."""

import triton
import triton.language as tl


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quotient(a, b):
    return a // tl.where(b == 0, 1, b)


@triton.jit
def remainder(a, b):
    return a % tl.where(b == 0, 1, b)


@triton.jit
def fp32_dot(a, b, start, precision: tl.constexpr):
    """`start + a @ b`. One running fp32 sum over all of K would be less exact than cuBLAS is."""
    if precision == "tf32":
        result = tl.dot(a, b, start, input_precision="tf32")
    elif precision == "fp64":
        wide = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64)
        if start is not None:
            wide += start.to(tl.float64)
        result = wide.to(tl.float32)
    else:
        # This keeps the ops that make `a` out of the product's layout, which Triton cannot compile.
        a = tl.reduce(tl.join(a, tl.full(a.shape, 0, a.dtype)), 2, plus)
        # Triton would fold a plain `+` into the product's own sum.
        result = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, 0.0 if start is None else start)
    return result


@triton.jit
def shifted(x, start, size: tl.constexpr, axis: tl.constexpr):
    """`size` rows or columns of `x`, from `start` on. Those outside it repeat its edge."""
    chosen = tl.minimum(tl.maximum(tl.arange(0, size) + start, 0), x.shape[axis] - 1)
    rows: tl.constexpr = x.shape[0]
    cols: tl.constexpr = x.shape[1]
    # Triton 3.6 can fail on a gather that is longer than its source, so the source is repeated.
    if axis == 0:
        index = tl.broadcast_to(chosen[:, None], (size, cols))
        if size > rows:
            x = tl.broadcast_to(x[None, :, :], (size // rows, rows, cols)).reshape(size, cols)
    else:
        index = tl.broadcast_to(chosen[None, :], (rows, size))
        if size > cols:
            x = tl.broadcast_to(x[:, None, :], (rows, size // cols, cols)).reshape(rows, size)
    return tl.gather(x, index, axis)


@triton.jit
def _with_sign_of(size, x):
    sign = x.to(tl.uint32, bitcast=True) >> 31 << 31
    return (size.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def round_inwards(x):
    return _with_sign_of(tl.floor(tl.abs(x)), x)


@triton.jit
def round_away(x):
    whole = tl.floor(tl.abs(x))
    return _with_sign_of(tl.where(tl.abs(x) - whole >= 0.5, whole + 1.0, whole), x)


@triton.jit
def round_to_even(x):
    size = tl.abs(x)
    return _with_sign_of(tl.where(size < 8388608.0, size + 8388608.0 - 8388608.0, size), x)


@triton.jit
def off_tie(x, bits: tl.constexpr):
    """Sets the lowest bit, so that a narrowing cast then rounds ties away from zero."""
    return tl.where(x - x == 0, (x.to(bits, bitcast=True) | 1).to(x.dtype, bitcast=True), x)


@triton.jit
def clamped(x, low: tl.constexpr, high: tl.constexpr):
    return tl.minimum(tl.maximum(x, tl.full((), low, x.dtype)), tl.full((), high, x.dtype))


@triton.jit
def saturated(x, dtype: tl.constexpr, low: tl.constexpr, high: tl.constexpr):
    """Converts a whole fp32 number to an integer, with saturation. NaN gives zero."""
    is_high, is_low = x >= high * 1.0, x <= low * 1.0
    inside = tl.where(is_high | is_low | (x != x), 0.0, x).to(dtype)
    inside = tl.where(is_low, tl.full((), low, dtype), inside)
    return tl.where(is_high, tl.full((), high, dtype), inside)
