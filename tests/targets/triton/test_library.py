"""Every library op against PyTorch, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    NOT_ON_TRITON,
    check_gradients,
    check_outputs,
    check_sample,
    sliced,
    small_layer,
    transposed,
)
from support import assert_matches_eager, randn, slow

import pypto_ops
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import Layer, layer_sample, layer_samples, vector_ops

pytestmark = pytest.mark.usefixtures("on_triton", "poisoned_allocations")
ops = torch.ops.pypto
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


every_dtype = pytest.mark.parametrize("dtype", [BF16, slow(FP16), slow(FP32)])
# The widest rows are streamed.
every_width = pytest.mark.parametrize("width", [250, slow(1), slow(4099)])


def check(op, reference, *args):
    check_outputs(op, reference, *args)
    check_gradients(op, reference, *args)


@every_dtype
@pytest.mark.parametrize("op", [op for op in vector_ops() if op not in NOT_ON_TRITON])
def test_the_layer_call_of_each_vector_op(dtype, op):
    check_sample(layer_sample(op, small_layer(dtype)))


@every_dtype
def test_add(dtype):
    x, y = sliced(randn(3, 50, 70, dtype=dtype)), randn(70, dtype=dtype)
    check(lambda x, y: ops.add(x, y, 0.5), lambda x, y: torch.add(x, y, alpha=0.5), x, y)


@pytest.mark.parametrize("dtype", [FP32, slow(FP16), slow(BF16)])
def test_matmul(dtype):
    a, b = randn(2, 70, 150, dtype=dtype), randn(2, 150, 90, dtype=dtype)
    check(ops.matmul, torch.matmul, a, transposed(b))


@pytest.mark.slow
@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (1, 70, 300), (300, 1, 17), (33, 200, 1)])
def test_thin_products(m, k, n):
    check(ops.matmul, torch.matmul, randn(m, k, dtype=FP16), randn(k, n, dtype=FP16))


@every_dtype
@pytest.mark.parametrize("name", [x if x == "gelu" else slow(x) for x in ACTIVATIONS])
def test_linear(dtype, name):
    shapes = (70, 100), (90, 100), (90,), (70, 90)
    check(
        lambda x, w, b, r: ops.linear(x, w, b, name, r),
        lambda x, w, b, r: ACTIVATIONS[name](F.linear(x, w, b)) + r,
        *(randn(*shape, dtype=dtype) / 3 for shape in shapes),
    )


@every_dtype
@every_width
def test_softmax(dtype, width):
    check(ops.softmax, lambda x: x.softmax(-1), randn(19, width, dtype=dtype))


@every_dtype
@pytest.mark.parametrize("width", [250, slow(4099)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "add_rms_norm"])
def test_norms(dtype, width, name):
    x, w = randn(19, width, dtype=dtype), randn(width, dtype=dtype)
    reference, args = {
        "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), (x, w, w.flip(0))),
        "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), (x, w)),
        "add_rms_norm": (
            lambda x, y, w: (F.rms_norm(x + y, w.shape, w, 1e-6), x + y),
            (x, x.flip(0), w),
        ),
    }[name]
    check(getattr(ops, name), reference, *args)


@every_dtype
def test_rope(dtype):
    def reference(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    check(ops.rope, reference, *(randn(*s, dtype=dtype) for s in ((2, 3, 7, 58), (7, 58), (7, 58))))


def check_attention(dtype, size, queries, keys, mask, is_causal):
    def reference(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    q = randn(1, 2, queries, size, dtype=dtype)
    k, v = randn(2, 1, 1, keys, size, dtype=dtype)
    check(lambda *args: ops.attention(*args, is_causal), reference, q, k, v, mask)


@every_dtype
@pytest.mark.parametrize("size", [40, slow(128), slow(200)])
def test_causal_attention(dtype, size):
    check_attention(dtype, size, 135, 150, None, True)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("kind", ["none", "bool", "added", "added to keys"])
def test_masked_attention(queries, kind):
    added = randn(queries, 150, dtype=FP16)
    masks = {"none": None, "bool": added > -1, "added": added, "added to keys": added[:1]}
    check_attention(FP16, 64, queries, 150, masks[kind], False)


@pytest.mark.parametrize("op", [op for op in public_ops() if "quant" in op])
def test_the_other_quantized_calls_are_refused(op):
    first, *others = layer_samples(op, Layer(BF16, tokens=5, width=256)).values()
    for sample in [first, *others] if op in NOT_ON_TRITON else others:
        with pytest.raises(pypto_ops.CompileError, match="triton target cannot express"):
            sample.run()


@every_dtype
def test_quant_matmul(dtype):
    a, b = (torch.randint(-128, 128, s, dtype=torch.int8) for s in ((70, 300), (300, 90)))
    per_row, per_column, bias = torch.rand(70, 1) / 100, torch.rand(90) / 100, randn(90)
    product = a.double() @ b.double()
    assert_matches_eager(
        ops.quant_matmul(a, b, per_row, per_column, bias, dtype),
        (product.float() * per_row * per_column + bias).to(dtype),
        product * per_row * per_column + bias,
    )
