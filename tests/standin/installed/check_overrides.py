"""What torch_npu does otherwise than PyTorch."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from support import assert_matches_eager, randn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops

sdpa = F.scaled_dot_product_attention


def ops_of(function, *args):
    """Those that a tracer sees in the forward and the backward pass."""
    seen = set()

    class Note(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    with Note():
        function(*(x.npu().requires_grad_(x.is_floating_point()) for x in args)).sum().backward()
    return seen


def test_matmul_and_silu_keep_their_own_backward_ops():
    seen = ops_of(lambda x, w: F.silu(F.linear(x, w)).softmax(-1), randn(2, 3, 4), randn(5, 4))
    assert {"matmul", "matmul_backward", "silu_backward", "_softmax"} <= seen
    assert not {"mm", "bmm"} & seen


@pytest.mark.parametrize("a", [(3,), (2, 3), (1, 2, 3), (2, 1, 2, 3)])
@pytest.mark.parametrize("b", [(3,), (3, 2), (2, 3, 1)])
def test_matmul_has_every_derivative(a, b):
    args = [randn(*shape).double().npu().requires_grad_() for shape in (a, b)]
    assert gradcheck(torch.matmul, args, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(torch.matmul, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    ("backward_op", "function"),
    [
        ("npu_gather_backward", lambda x: x.gather(1, torch.tensor([[2, 2], [0, 1]]).npu())),
        ("repeat_interleave_backward_int", lambda x: x.repeat_interleave(2)),
        ("repeat_interleave_backward_int", lambda x: x.repeat_interleave(3, -1)),
    ],
)
def test_indexing_has_backward_ops_of_its_own(backward_op, function):
    assert backward_op in ops_of(function, randn(2, 3))
    x = randn(2, 3).double().npu().requires_grad_()
    assert gradcheck(function, x, check_forward_ad=True) and gradgradcheck(function, x)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_reaches_them_all():
    def loss(x):
        x = x.repeat_interleave(2, 1).gather(2, x.argsort(2))
        return sdpa(x @ x.mT @ x, x, x).sum()

    x, per_sample = randn(3, 1, 2, 5, 4), torch.func.vmap(torch.func.grad(loss))
    torch.testing.assert_close(per_sample(x.npu()).cpu(), per_sample(x), atol=1e-4, rtol=1e-4)


SEEN = torch.arange(35).view(5, 7) % 3 * torch.arange(5)[:, None] > 0  # the first row sees nothing
ATTENTION = {
    "plain": (True, lambda q, k, v: sdpa(q, k, v)),
    "causal": (True, lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.2)),
    "bool mask": (True, lambda q, k, v: sdpa(q, k, v, SEEN.to(q.device))),
    "padding": (True, lambda q, k, v: sdpa(q, k, v, SEEN[None, None, 1:2].to(q.device))),
    "groups": (True, lambda q, k, v: sdpa(q, k[:, :2], v[:, :2, :, :4], enable_gqa=True)),
    "added mask": (False, lambda q, k, v: sdpa(q, k, v, SEEN.to(q))),
    "three axes": (False, lambda q, k, v: sdpa(q[0], k[0], v[0], SEEN.to(q.device))),
    "odd head size": (False, lambda q, k, v: sdpa(q, k, v[..., :3])),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_sdpa_is_fused_where_torch_npu_fuses_it(name):
    is_fused, function = ATTENTION[name]
    qkv = randn(2, 4, 5, 8), *randn(2, 2, 4, 7, 8)
    fused = {"npu_fusion_attention", "npu_fusion_attention_grad"}
    assert ops_of(function, *qkv) & fused == (fused if is_fused else set())

    def results(*to):
        args = [x.to(*to, copy=True).requires_grad_() for x in qkv]
        out = function(*args)
        return [x.cpu() for x in (out, *torch.autograd.grad(out.square().sum(), args))]

    for triple in zip(results("npu"), results("cpu"), results(torch.float64), strict=True):
        assert_matches_eager(*triple)


def test_sdpa_refuses_what_torch_npu_refuses():
    x, mask = randn(1, 1, 4, 8).bfloat16().npu(), torch.ones(4, 4, device="npu")
    with pytest.raises(pypto_ops.PyptoError, match="attn_mask must be bool or"):
        sdpa(x, x, x, mask)
    with pytest.raises(pypto_ops.PyptoError, match="must be None when is_causal"):
        sdpa(x, x, x, mask.bool(), is_causal=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        sdpa(forward_ad.make_dual(x, x), x, x)


def test_the_fused_op_as_transformers_calls_it():
    q, k, v = randn(2, 3, 2, 8), *randn(2, 2, 5, 2, 8)
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
    args = q.npu(), k.npu(), v.npu(), 2, "BSND"
    out = torch_npu.npu_fusion_attention(*args, atten_mask=triangle, scale=0.5, sparse_mode=3)[0]
    seen = torch.ones(3, 5, dtype=torch.bool).tril(2)
    expected = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), seen, scale=0.5)
    torch.testing.assert_close(out.cpu(), expected.transpose(1, 2))
    with pytest.raises(NotImplementedError, match="lacks keep_prob below 1"):
        torch_npu.npu_fusion_attention(*args, keep_prob=0.9)


def test_a_dropout_mask_has_one_bit_for_each_element():
    x = torch.ones(10, 15, device="npu", requires_grad=True)
    result, mask = torch.native_dropout(x, 0.5, True)
    result.sum().backward()
    assert (mask.dtype, mask.shape) == (torch.uint8, (32,))
    assert torch.equal(x.grad, result) and set(result.flatten().tolist()) == {0, 2}


def test_a_histogram_of_integers():
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32, device="npu"), 3, 0, 2)
    assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.int32)


def test_zeros_that_have_no_storage():
    x = torch.randn(4, device="npu", requires_grad=True)
    x.sgn().sum().backward()
    assert x.grad.tolist() == [0] * 4


def test_tied_weights_stay_tied_when_a_module_moves():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    weight = model[1].weight = model[0].weight
    for device in ("npu", "cpu"):
        model.zero_grad()
        model.to(device)(torch.ones(3, device=device)).sum().backward()
        assert model[1].weight is model[0].weight is weight
        assert weight.grad.device.type == device
