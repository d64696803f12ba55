"""Activation functions and their derivatives, on fp32 tiles that share a valid shape.

The language has no erf, tanh or sigmoid, so these are built from exp. No constant has more than six
decimals, because Huawei's compiler keeps only that many.
"""

import pypto_ops.language as pl

NONE, RELU, GELU, GELU_TANH, SILU = 0, 1, 2, 3, 4
ACTIVATIONS = [NONE, RELU, GELU, GELU_TANH, SILU]

# gelu_tanh(x) = x * sigmoid(TANH_SCALE * (x + TANH_CUBIC * x^3))
TANH_SCALE = 1.595769
TANH_CUBIC = 0.044715
SQRT_TWO_PI = 2.506628


def horner_step(total, coefficient, u):
    pl.add(total, total, coefficient)
    pl.mul(total, total, u)


def normal_tails(tails, u, x):
    """tails = P(|Z| > |x|) for a standard normal Z, and u = min(|x|, 8) / 8.

    The logarithm of that probability is a minimax polynomial in u, which puts GELU within 4e-8.
    """
    pl.abs(u, x)
    pl.minimum(u, u, 8.0)
    pl.mul(u, u, 0.125)
    pl.mul(tails, u, -16.145906)
    horner_step(tails, 33.339948, u)
    horner_step(tails, -20.51236, u)
    horner_step(tails, -6.82283, u)
    horner_step(tails, 20.600977, u)
    horner_step(tails, -18.671684, u)
    horner_step(tails, -20.369725, u)
    horner_step(tails, -6.383098, u)
    pl.exp(tails, tails)


def gate_denominator(out, x, kind):
    """out = 1 + exp(-z), where the activation is x * sigmoid(z)."""
    if kind == SILU:
        pl.neg(out, x)
    else:
        pl.mul(out, x, x)
        pl.mul(out, out, TANH_CUBIC)
        horner_step(out, 1.0, x)
        pl.mul(out, out, -TANH_SCALE)
    pl.exp(out, out)
    pl.add(out, out, 1.0)


def activate(x, kind, t0, t1):
    """x = f(x)"""
    if kind == RELU:
        pl.relu(x, x)
    elif kind == GELU:
        # gelu(x) = relu(x) - |x| * P(Z > |x|)
        normal_tails(t0, t1, x)
        pl.mul(t0, t0, t1)
        pl.mul(t0, t0, 4.0)
        pl.relu(x, x)
        pl.sub(x, x, t0)
    elif kind != NONE:
        gate_denominator(t0, x, kind)
        pl.div(x, x, t0)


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
        # s * (1 + x * z' * (1 - s)), with s = sigmoid(z)
        gate_denominator(t0, x, kind)
        pl.recip(t0, t0)
        pl.neg(out, t0)
        horner_step(out, 1.0, x)
        if kind == GELU_TANH:
            pl.mul(t1, x, x)
            pl.minimum(t1, t1, 10000.0)  # s is long since 0 or 1, and must not meet an overflow
            pl.mul(t1, t1, 3 * TANH_CUBIC)
            horner_step(t1, 1.0, out)
            pl.mul(out, t1, TANH_SCALE)
        horner_step(out, 1.0, t0)
        pl.mul(out, out, grad)
