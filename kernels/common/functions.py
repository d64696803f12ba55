"""Functions that the language lacks, for generated kernels. Tiles are fp32 and share a valid shape.

`out` and the scratch tiles `t0` and `t1` differ from each other and from `x`, which is only read.
Huawei's compiler keeps six decimals of a constant, so polynomials have their minimax coefficients
multiplied by 64.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.activations import horner_step, normal_tails

UNSCALE = 1 / 64


def sigmoid(out, x):
    pl.neg(out, x)
    pl.exp(out, out)
    pl.add(out, out, 1.0)
    pl.recip(out, out)


def gelu(out, x, t0):
    """relu(x) - |x| * P(Z > |x|)"""
    normal_tails(out, t0, x)
    pl.mul(out, out, t0)
    pl.mul(out, out, 4.0)
    # This is relu(x), but NaN at minus infinity, where eager multiplies that by 0.
    pl.minimum(t0, x, 0.0)
    pl.sub(t0, x, t0)
    pl.sub(out, t0, out)


def tanh(out, x, t0, t1, mask):
    # Far from zero: 1 - 2 / (exp(2|x|) + 1)
    pl.abs(out, x)
    pl.lt(mask, out, 0.625)
    pl.add(out, out, out)
    pl.exp(out, out)
    pl.add(out, out, 1.0)
    pl.recip(out, out)
    pl.mul(out, out, -2.0)
    pl.add(out, out, 1.0)
    # Near it: x + x^3 * P(x^2)
    pl.mul(t1, x, x)
    pl.mul(t0, t1, -0.365114)
    horner_step(t0, 1.320897, t1)
    horner_step(t0, -3.439341, t1)
    horner_step(t0, 8.532123, t1)
    horner_step(t0, -21.3333, t1)
    join_odd_function(out, x, t0, t1, mask)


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
    join_odd_function(out, x, t0, t1, mask)


def join_odd_function(far, x, near, t1, is_near):
    """far = x + x * near / 64 where `is_near`, and elsewhere `far` with the sign of x."""
    pl.mul(near, near, UNSCALE)
    pl.mul(near, near, x)
    pl.add(near, near, x)
    pl.add(t1, x, x)  # at least 1 in size wherever `far` is chosen
    pl.minimum(t1, t1, 1.0)
    pl.maximum(t1, t1, -1.0)
    pl.mul(far, far, t1)
    pl.select(far, is_near, near, far, t1)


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
