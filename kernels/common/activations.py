"""The activations that a tiling key can choose, and their derivatives.

All tiles but `mask` are fp32, and all share a valid shape.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.functions import (
    TANH_CUBIC,
    TANH_SCALE,
    gelu,
    gelu_tanh,
    gelu_tanh_exponential,
    horner_step,
    normal_tails,
    sigmoid,
    silu,
)

NONE, RELU, GELU, GELU_TANH, SILU = 0, 1, 2, 3, 4
ACTIVATIONS = [NONE, RELU, GELU, GELU_TANH, SILU]

SQRT_TWO_PI = 2.506628


def activate(x, kind, t0, t1):
    """x = f(x)"""
    if kind == RELU:
        pl.relu(x, x)
    elif kind == GELU:
        gelu(x, x, t0, t1)
    elif kind == GELU_TANH:
        gelu_tanh(x, x, t0)
    elif kind == SILU:
        silu(x, x, t0)


def differentiate(out, grad, x, kind, t0, t1, mask):
    """out = grad * f'(x)"""
    if kind == RELU:
        pl.le(mask, x, 0.0)
        pl.expands(out, 0.0)
        pl.select(out, mask, out, grad, t0)
    elif kind == GELU:
        # P(Z < x) + x * density(x)
        normal_tails(out, t1, x)
        pl.mul(out, out, 0.5)
        pl.neg(t0, out)
        pl.add(t0, t0, 1.0)
        pl.gt(mask, x, 0.0)
        pl.select(out, mask, t0, out, t1)
        pl.mul(t0, x, x)
        pl.mul(t0, t0, -0.5)
        pl.exp(t0, t0)
        pl.mul(t0, t0, x)
        pl.div(t0, t0, SQRT_TWO_PI)
        pl.add(out, out, t0)
        pl.mul(out, out, grad)
    else:
        # With f(x) = x * s and s = sigmoid(z), the derivative is s * (1 + x * z' * (1 - s)).
        if kind == SILU:
            sigmoid(t0, x)
            pl.neg(out, t0)
            horner_step(out, 1.0, x)
        else:
            # Here z' is large, so 1 - s is taken as exp(-z) * s, which does not cancel.
            gelu_tanh_exponential(out, x)
            pl.add(t0, out, 1.0)
            pl.recip(t0, t0)
            pl.minimum(out, out, 1e30)
            pl.mul(out, out, t0)
            pl.mul(out, out, x)
            pl.mul(t1, x, x)
            pl.minimum(t1, t1, 10000.0)  # avoids 0 * inf; s is already 0 or 1 by then
            pl.mul(t1, t1, 3 * TANH_CUBIC)
            horner_step(t1, 1.0, out)
            pl.mul(out, t1, TANH_SCALE)
        horner_step(out, 1.0, t0)
        pl.mul(out, out, grad)
