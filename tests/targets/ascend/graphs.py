"""Models for which the torch.compile backend writes kernels."""

import torch
import torch.nn.functional as F
from support import randn


def product(x, w, b):
    return x @ w.T


def residual(x, w, b):
    return F.linear(x, w, b) * 0.5 + x


def mlp(x, w, b):
    return F.linear(F.gelu(F.linear(x, w, b)), w, b).tanh()


def gated(x, w, b):
    return F.silu(F.linear(x, w)) * F.linear(x, w, b).sigmoid()


def masked(x, w, b):
    scores = x @ w.T
    return torch.where(scores > b, scores.exp().rsqrt(), scores.abs().clamp(max=0.5)).float()


def pointwise(x, w, b):
    return (x + b + x.flip(0)).relu() * 3 - b


def normed(x, w, b):
    return F.linear(F.layer_norm(x, b.shape, b, b), w).softmax(-1)


GRAPHS = [product, residual, mlp, gated, masked, pointwise, normed]


def inputs(dtype):
    return randn(45, 72, dtype=dtype), randn(72, 72, dtype=dtype) / 8, randn(72, dtype=dtype)


def compiled(graph):
    torch.compiler.reset()
    return torch.compile(graph, backend="pypto", dynamic=False)
