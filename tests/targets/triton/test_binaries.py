"""What the library's kernels become for sm_90a, at the sizes of real models."""

import re

import pytest
import torch
from catalog import graphs
from op_checks import NOT_ON_TRITON, small_layer
from support import slow
from targets.triton.mock_gpu import H100_SHARED_BYTES, disassembled

from pypto_ops.registry.op import OPS, public_ops
from pypto_ops.registry.samples import Layer, few_samples, layer_sample, vector_ops

ops = torch.ops.pypto
BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture
def untuned(gpu):
    """Each kernel is launched once, in the form that is tried first."""
    gpu.is_capturing = True


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def train(out):
    out.backward(torch.empty_like(out))


def assert_at_home_on_hopper(launches, names):
    products = [x for x in launches if x.name in names]
    assert {x.name for x in products} == set(names)
    for launch in products:
        ptx = launch.binary.asm["ptx"]
        assert ".target sm_90a" in ptx
        assert "wgmma.mma_async" in ptx and "cp.async" in ptx, launch.name
        # Where ptxas gives up on overlapping them, it waits after each `wgmma`.
        sass = disassembled(launch.binary)
        assert sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") + sass.count("IGMMA"), (
            launch.name
        )
        assert launch.binary.metadata.shared <= H100_SHARED_BYTES, launch.name
    assert [(x.name, x.binary.n_spills) for x in launches if x.binary.n_spills] == []


@pytest.mark.parametrize(
    "dtype, m, n, k",
    [(BF16, 4096, 4096, 4096), slow(FP16, 1001, 3080, 776), slow(BF16, 512, 768, 768)],
)
def test_linear_forward_and_backward(gpu, dtype, m, n, k):
    shapes = (m, k), (n, k), (n,), (m, n)
    x, weight, bias, residual = (empty(*shape, dtype=dtype) for shape in shapes)
    ops.linear(x, weight)
    train(ops.linear(x, weight, bias, "gelu", residual))
    assert_at_home_on_hopper(gpu.launches, ["matmul", "linear"])


@pytest.mark.parametrize(
    "dtype, size, length, is_causal, has_mask",
    [
        (BF16, 128, 2048, True, False),
        slow(FP16, 128, 1000, True, False),
        slow(BF16, 128, 2048, False, False),
        slow(BF16, 128, 1000, False, True),
        slow(BF16, 256, 1000, True, False),
    ],
)
def test_attention_forward(gpu, dtype, size, length, is_causal, has_mask):
    q = empty(1, 8, length, size, dtype=dtype)
    ops.attention(q, q, q, empty(length, length, dtype=dtype) if has_mask else None, is_causal)
    assert_at_home_on_hopper(gpu.launches, ["attention"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, size, length", [(BF16, 128, 2048), (FP16, 64, 2048), (BF16, 64, 1000), (BF16, 40, 1000)]
)
def test_attention_forward_and_backward(gpu, dtype, size, length):
    q = empty(1, 8, length, size, dtype=dtype)
    train(ops.attention(q, q, q, None, True))
    assert_at_home_on_hopper(gpu.launches, ["attention", "attention_dq", "attention_dk_dv"])


@pytest.mark.parametrize("dtype", [slow(torch.int8), slow(torch.float8_e4m3fn)])
def test_quant_matmul(gpu, dtype):
    a, scale = torch.empty(4096, 4096, dtype=dtype), torch.empty(4096)
    ops.quant_matmul(a, a.t(), scale, scale, None, BF16)
    assert_at_home_on_hopper(gpu.launches, ["quant_matmul"])


@pytest.mark.slow
def test_a_generated_epilogue(gpu, op_by_op):
    x = torch.empty(2048, 2048, dtype=BF16)
    graphs.compiled(graphs.mlp)(x, x, x[0])
    assert len(gpu.launches) == 2
    assert_at_home_on_hopper(gpu.launches, [x.name for x in gpu.launches])


# Indices, counts and routing weights are moved one at a time.
SINGLE_ELEMENTS = {
    "store_kv": ["ld.global.b64"],
    "moe_permute": ["ld.global.b64", "ld.global.b32", "st.global.b32"],
    "moe_unpermute": ["ld.global.b32", "ld.global.b16"],
}


def test_cross_entropy_moves_its_rows_16_bytes_at_a_time(gpu):
    """It also moves single numbers, a few for each row."""
    layer_sample("cross_entropy", Layer(BF16, 16, 16384)).run()
    launches = {launch.name: launch.binary for launch in gpu.launches}
    assert "ld.global.v4.b32" in launches["scan_logits"].asm["ptx"]
    for access in ("ld.global.v4.b32", "st.global.v4.b32"):
        assert access in launches["cross_entropy_backward"].asm["ptx"]
    assert not any(binary.n_spills for binary in launches.values())


@pytest.mark.parametrize(
    "op", [op for op in vector_ops() if op != "cross_entropy" and "quant" not in op]
)
def test_vector_ops_move_16_bytes_at_a_time(gpu, op):
    args = layer_sample(op, Layer(BF16, 512, 4096, head_size=128)).arguments()
    OPS[op].call(*args)
    codes = [launch.binary.asm["ptx"] for launch in gpu.launches]
    # Some of moe_permute's launches move only the experts' ids.
    for code in ["".join(codes)] if op == "moe_permute" else codes:
        accesses = set(re.findall(r"(?:ld|st)\.global\S*", code))
        assert accesses == {"ld.global.v4.b32", "st.global.v4.b32", *SINGLE_ELEMENTS.get(op, ())}
    assert all(launch.binary.n_spills == 0 for launch in gpu.launches)


@pytest.mark.slow
@pytest.mark.parametrize("has_fast_fp64", [True, False])
def test_fp32_attention_compiles_with_and_without_fp64(gpu, monkeypatch, has_fast_fp64):
    monkeypatch.setattr("pypto_ops.targets.triton.gpu._has_fast_fp64", lambda _: has_fast_fp64)
    q, kv = empty(2, 4, 131, 24, dtype=torch.float32), torch.empty(2, 2, 150, 24)
    train(ops.attention(q, kv, kv, torch.empty(131, 150, dtype=torch.bool), True))
    assert (".f64" in gpu.launches[-1].binary.asm["ptx"]) == has_fast_fp64


@pytest.mark.slow
def test_the_gradient_of_a_mask_compiles(gpu):
    q, kv = empty(1, 2, 45, 64), empty(1, 1, 150, 64)
    train(ops.attention(q, kv, kv, empty(45, 150, dtype=torch.float32)))
    assert gpu.launches[-1].name == "attention_dmask"


@pytest.mark.slow
@pytest.mark.parametrize(
    "op", [op for op in public_ops() if op not in ("attention", *NOT_ON_TRITON)]
)
def test_every_other_op_and_its_gradient_compile(gpu, op):
    # Of the quantized ops, Triton has only some forms.
    for sample in [layer_sample(op, small_layer())] if "quant" in op else few_samples(op, 2):
        gpu.launches.clear()
        sample.run()
        assert gpu.launches, sample


@pytest.mark.parametrize("precision, has_tf32", [("highest", False), ("high", True)])
def test_fp32_follows_torchs_matmul_precision(gpu, precision, has_tf32):
    x, before = torch.empty(64, 64), torch.get_float32_matmul_precision()
    ops.matmul(x, x)  # a binary of the other precision must not be reused
    torch.set_float32_matmul_precision(precision)
    try:
        ops.matmul(x, x)
    finally:
        torch.set_float32_matmul_precision(before)
    assert (".tf32" in gpu.launches[-1].binary.asm["ptx"]) == has_tf32
