"""Functions that the language lacks, built from `exp` and `log`.

All tiles are fp32 and share a valid shape. Unless a function says otherwise, `out` and the scratch
tiles `t0` and `t1` differ from each other and from `x`, which is only read.

Huawei's compiler keeps six decimals of a constant. So polynomials with small minimax coefficients
have them multiplied by 64.
"""

import pypto_ops.language as pl

UNSCALE = 1 / 64
# gelu_tanh(x) = x * sigmoid(TANH_SCALE * (x + TANH_CUBIC * x^3))
TANH_SCALE = 1.595769
TANH_CUBIC = 0.044715

# How many vector ops each function takes. The planner weighs an epilogue's length by this.
VECTOR_OPS = {
    "sigmoid": 4,
    "silu": 4,
    "gelu_tanh": 8,
    "log1p": 9,
    "gelu": 23,
    "tanh": 26,
    "erf": 39,
}


def horner_step(total, coefficient, x):
    """total = (total + coefficient) * x"""
    pl.add(total, total, coefficient)
    pl.mul(total, total, x)


def sigmoid_denominator(out, x):
    """out = 1 + exp(-x)"""
    pl.neg(out, x)
    pl.exp(out, out)
    pl.add(out, out, 1.0)


def sigmoid(out, x):
    sigmoid_denominator(out, x)
    pl.recip(out, out)


def silu(out, x, t0):
    """`out` may be `x`."""
    sigmoid_denominator(t0, x)
    pl.div(out, x, t0)


def gelu_tanh_exponential(out, x):
    """out = exp(-z), where gelu_tanh(x) = x * sigmoid(z)"""
    pl.mul(out, x, x)
    pl.mul(out, out, TANH_CUBIC)
    horner_step(out, 1.0, x)
    pl.mul(out, out, -TANH_SCALE)
    pl.exp(out, out)


def gelu_tanh(out, x, t0):
    """`out` may be `x`."""
    gelu_tanh_exponential(t0, x)
    pl.add(t0, t0, 1.0)
    pl.div(out, x, t0)


def normal_tails(tails, u, x):
    """tails = P(|Z| > |x|) for a standard normal Z, and u = min(|x|, 8) / 2.

    The logarithm of that probability is a polynomial in u, which puts GELU within 4e-8. Its
    coefficients were fitted as numbers of six decimals, so none can be rounded or scaled alone.
    """
    pl.abs(u, x)
    pl.minimum(u, u, 8.0)
    pl.mul(u, u, 0.5)
    pl.mul(tails, u, -0.000271)
    horner_step(tails, 0.002179, u)
    horner_step(tails, -0.005338, u)
    horner_step(tails, -0.006286, u)
    horner_step(tails, 0.080247, u)
    horner_step(tails, -0.291677, u)
    horner_step(tails, -1.273117, u)
    horner_step(tails, -1.595774, u)
    pl.exp(tails, tails)


def gelu(out, x, t0, t1):
    """out = relu(x) - |x| * P(Z > |x|). `out` may be `x` or `t0`."""
    normal_tails(t0, t1, x)
    pl.mul(t0, t0, t1)
    # This is relu(x), except that minus infinity gives NaN, as PyTorch's GELU does.
    pl.minimum(t1, x, 0.0)
    pl.sub(t1, x, t1)
    pl.sub(out, t1, t0)


def tanh(out, x, t0, t1, mask):
    """`out` may be `x`."""
    # Near zero: x + x^3 * P(x^2)
    pl.mul(t1, x, x)
    pl.lt(mask, t1, 0.390625)
    pl.mul(t0, t1, -0.365114)
    horner_step(t0, 1.320897, t1)
    horner_step(t0, -3.439341, t1)
    horner_step(t0, 8.532123, t1)
    horner_step(t0, -21.3333, t1)
    finish_near_part(t0, t1, x)
    # Far from it: 1 - 2 / (exp(2|x|) + 1)
    pl.abs(out, x)
    pl.add(out, out, out)
    pl.exp(out, out)
    pl.add(out, out, 1.0)
    pl.recip(out, out)
    pl.mul(out, out, -2.0)
    pl.add(out, out, 1.0)
    join_odd_function(out, t0, t1, mask)


def erf(out, x, t0, t1, mask):
    # Far from zero: 1 - exp(Q(|x| - 1)), which is 1 from |x| = 4 on
    pl.abs(t1, x)
    pl.lt(mask, t1, 1.0)
    pl.minimum(t1, t1, 4.0)
    pl.sub(t1, t1, 1.0)
    pl.mul(out, t1, -0.073628)
    horner_step(out, 0.577669, t1)
    horner_step(out, -2.625663, t1)
    horner_step(out, -53.966524, t1)
    horner_step(out, -168.893346, t1)
    pl.sub(out, out, 118.374759)
    pl.mul(out, out, UNSCALE)
    pl.exp(out, out)
    pl.neg(out, out)
    pl.add(out, out, 1.0)
    # Near it: x + x * P(x^2)
    pl.mul(t1, x, x)
    pl.mul(t0, t1, 0.005026)
    horner_step(t0, -0.051265, t1)
    horner_step(t0, 0.332053, t1)
    horner_step(t0, -1.718644, t1)
    horner_step(t0, 7.221494, t1)
    horner_step(t0, -24.072081, t1)
    pl.add(t0, t0, 8.216267)
    finish_near_part(t0, t1, x)
    join_odd_function(out, t0, t1, mask)


def finish_near_part(near, sign, x):
    """near = x + x * near / 64, and `sign` is that of x wherever |x| is at least 1/2."""
    pl.mul(near, near, UNSCALE)
    pl.mul(near, near, x)
    pl.add(near, near, x)
    pl.add(sign, x, x)
    pl.minimum(sign, sign, 1.0)
    pl.maximum(sign, sign, -1.0)


def join_odd_function(far, near, sign, is_near):
    pl.mul(far, far, sign)
    pl.select(far, is_near, near, far, sign)


def log1p(out, x, t0, t1):
    """log(1 + x), less the error of rounding 1 + x, which only matters from -1/2 to 1."""
    pl.minimum(out, x, 1.0)
    pl.maximum(out, out, -0.5)
    pl.add(t0, out, 1.0)
    pl.sub(t1, t0, 1.0)
    pl.sub(t1, t1, out)
    pl.div(t1, t1, t0)
    pl.add(out, x, 1.0)
    pl.log(out, out)
    pl.sub(out, out, t1)
