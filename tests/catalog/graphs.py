"""Models for which the torch.compile backend writes kernels."""

from unittest import mock

import torch
import torch.nn.functional as F
from support import randn

from catalog import value_graphs
from pypto_ops.inductor import backend


def product(x, w, b):
    return x @ w.T


def residual(x, w, b):
    return F.linear(x, w, b) * 0.5 + x


def mlp(x, w, b):
    return F.linear(F.gelu(F.linear(x, w, b)), w, b).tanh()


def gated(x, w, b):
    return F.silu(F.linear(x, w)) * F.linear(x, w, b).sigmoid()


def projections(x, w, b):
    """Products that share `x`, with epilogues. The gradients of their weights have none."""
    q, k, v = F.linear(x, w, b) * 0.5, F.linear(x, w[:40] * 2), F.linear(x, w[:24] * 3, b[:24])
    return torch.cat([q.flip(0), k.flip(0), v.flip(0)], 1)


def bare_projections(x, w, b):
    return torch.cat([F.linear(x, w).flip(0), F.linear(x, w[:40]).flip(0)], 1)


def masked(x, w, b):
    scores = x @ w.T
    return torch.where(scores > b, scores.exp().rsqrt(), scores.abs().clamp(max=0.5)).float()


def pointwise(x, w, b):
    return (x + b + x.flip(0)).relu() * 3 - b


def normed(x, w, b):
    return F.linear(F.layer_norm(x, b.shape, b, b), w).softmax(-1)


def functions(x, w, b):
    """The primitives that the others lack, and a mask that is stored and then loaded."""
    size = x.abs() + 1
    hidden = ((x <= b) & (x != 0) | (x >= 1)).flip(0)
    smooth = size.log1p() + size.log() / size.sqrt() + x.erf()
    return smooth.masked_fill(hidden, 2) + x.half().to(x.dtype) + x.bfloat16().to(x.dtype)


def reduced(x, w, b):
    """Each reduction, per-row values that are stored and then loaded, and a choice between two."""
    shifted = x - x.amax(-1, keepdim=True)
    total, mean = shifted.exp().sum(-1, keepdim=True), x.mean(-1, keepdim=True)
    scale, is_low = torch.where(mean > 0, total.log(), mean.tanh()).flip(0), (mean < 0).flip(0)
    return torch.where(is_low, b, shifted * scale)


def rotated(x, w, b):
    """Halves of rows that are read and written in place, and a plain copy, in one launch."""
    heads = x.view(5, 9, 72).transpose(0, 1)
    low, high = heads.chunk(2, -1)
    return torch.cat([heads * b + torch.cat([-high, low], -1) * w[:5], heads[:2]])


def looked_up(x, w, b):
    """Rows that are gathered into a chain, scattered from one, and put at a run-time length."""
    ids = (torch.arange(45, device=x.device) * 7 - 9).flip(0) % 72
    table = (w * 2).flip(0)
    table[ids] = F.embedding(ids, w) * b[0] + x
    positions = torch.arange(45, device=x.device) + ids.flip(0)[2]
    return table.index_copy_(0, positions, x.relu()).flip(0)


# Triton runs these. It has neither integers in tiles nor a way to stop at a bad index.
FLOAT_GRAPHS = [
    projections,
    bare_projections,
    product,
    residual,
    mlp,
    gated,
    masked,
    pointwise,
    normed,
    functions,
    reduced,
    rotated,
]
GRAPHS = [*FLOAT_GRAPHS, looked_up, *value_graphs.GRAPHS]


def inputs(dtype):
    return randn(45, 72, dtype=dtype), randn(72, 72, dtype=dtype) / 8, randn(72, dtype=dtype)


def as_on_npu(module, example_inputs):
    """On CPU tensors, Inductor would take the pointwise chains and the norms."""
    with mock.patch.object(backend, "suits_inductor", return_value=False):
        return backend.compile_graph(module, example_inputs)


def compiled(graph):
    torch.compiler.reset()
    return torch.compile(graph, backend=as_on_npu, dynamic=False)
