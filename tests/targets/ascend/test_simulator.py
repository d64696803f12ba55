"""Generated sources in PTO-ISA's CPU simulator. They skip without PTO-ISA or a recent g++."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_matches_eager, check_op, to_double
from targets.ascend import catalog, graphs

from pypto_ops.cli.prebuild.samples import OPS, samples_of

pytestmark = pytest.mark.slow

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def linear(x, weight, bias, activation, residual=None):
    result = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return result if residual is None else result + residual


def layer_norm(x, weight, bias):
    weight, bias = (p if p is None else p.to(x.dtype) for p in (weight, bias))
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight if weight is None else weight.to(x.dtype), 1e-6)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(q, k, v, mask, is_causal):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)


def quant_matmul(a, b, scale_a, scale_b, bias, dtype):
    result = (a.double() @ b.double()).to(scale_a.dtype) * scale_a[:, None] * scale_b + (
        0 if bias is None else bias
    )
    return result if result.dtype is torch.float64 else result.to(dtype)


REFERENCES = {
    "add": lambda x, y, alpha: torch.add(x, y, alpha=alpha),
    "matmul": torch.matmul,
    "linear": linear,
    "softmax": torch.softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "add_rms_norm": lambda x, residual, weight: (rms_norm(x + residual, weight), x + residual),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "rope": rope,
    "attention": attention,
    "quant_matmul": quant_matmul,
}
# For Ascend, these examples are only type-checked.
BEYOND_THE_SIMULATOR = {
    "check_listed": "it lacks the form of TGATHER that lists the places of matches",
    "check_sorted_tail": "its TSORT32 does nothing when the rows share their indices",
    "check_bytes_by_row": "its TROWEXPANDDIV takes no bytes",
    "check_small_floats": "its TMATMUL takes no fp8",
    "check_casts_of_4_bits": "its TCVT rounds fp4 values to whole numbers",
}


def without_fp8(samples):
    return [sample for sample in samples if "float8" not in str(sample)]


SAMPLES = [x for op in OPS for x in random.Random(0).sample(without_fp8(samples_of(op)), 3)]


@pytest.mark.parametrize("check", catalog.CHECKS)
def test_every_op(simulator, check):
    if reason := BEYOND_THE_SIMULATOR.get(check.__name__):
        pytest.skip(f"beyond the simulator: {reason}")
    check()


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_library_ops_and_their_gradients(simulator, sample):
    reference = REFERENCES[sample.op]
    results = sample.run(), sample.run(op=reference), sample.run(to_double, reference)
    for ours, eager, exact in zip(*results, strict=True):
        assert_matches_eager(ours, eager, exact)


@pytest.mark.parametrize("graph", graphs.GRAPHS)
def test_generated_kernels(simulator, graph):
    dtype = FLOATS[graphs.GRAPHS.index(graph) % len(FLOATS)]
    check_op(graphs.compiled(graph), graph, *graphs.inputs(dtype))
