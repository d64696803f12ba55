"""Inputs and circumstances that have broken other kernel libraries, for every floating op."""

import mmap
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from op_checks import check_gradients, check_outputs, gradients, with_grad
from support import randn
from torch.utils import _pytree as pytree

import pypto_ops

ops = torch.ops.pypto
D = 72


def rms_norm(x, weight):
    return F.rms_norm(x, [D], weight, 1e-6)


def rotate_half(x):
    return torch.cat([-x[..., D // 2 :], x[..., : D // 2]], dim=-1)


# Each op and its reference, as functions of two [..., D] tensors and a [D, D] weight.
CASES = {
    "add": (lambda x, y, w: ops.add(x, y, 2), lambda x, y, w: x + 2 * y),
    "matmul": (lambda x, y, w: ops.matmul(x, w), lambda x, y, w: x @ w),
    "linear": (
        lambda x, y, w: ops.linear(x, w, w[0], "gelu", y),
        lambda x, y, w: F.gelu(F.linear(x, w, w[0])) + y,
    ),
    "softmax": (lambda x, y, w: ops.softmax(x), lambda x, y, w: x.softmax(-1)),
    "layer_norm": (
        lambda x, y, w: ops.layer_norm(x, w[0], w[:, 1]),
        lambda x, y, w: F.layer_norm(x, [D], w[0], w[:, 1]),
    ),
    "rms_norm": (lambda x, y, w: ops.rms_norm(x, w[0]), lambda x, y, w: rms_norm(x, w[0])),
    "add_rms_norm": (
        lambda x, y, w: ops.add_rms_norm(x, y, w[0]),
        lambda x, y, w: (rms_norm(x + y, w[0]), x + y),
    ),
    "swiglu": (lambda x, y, w: ops.swiglu(x, y), lambda x, y, w: F.silu(x) * y),
    "rope": (lambda x, y, w: ops.rope(x, y, w[0]), lambda x, y, w: x * y + rotate_half(x) * w[0]),
}
each_op = pytest.mark.parametrize(("op", "reference"), CASES.values(), ids=CASES)


def weight():
    return randn(D, D) / D**0.5


def using_all(function):
    """Makes every argument count, so that each has a gradient."""
    return lambda *args: (function(*args), *(x.clone() for x in args))


def everything(x, y, w):
    return pytree.tree_leaves([op(x, y, w) for op, _ in CASES.values()])


@each_op
def test_slices_of_a_fused_projection(op, reference):
    x, y, _ = randn(2, 19, 3 * D).split(D, dim=-1)
    check_outputs(op, reference, x, y, weight())
    check_gradients(using_all(op), using_all(reference), x, y, weight())


@each_op
def test_leading_axes_that_do_not_collapse_and_a_strided_weight(op, reference):
    x, y = randn(3, 4, 3, 6, D)[1:, 1:, 1:, 1:], randn(5, 2, 3, 2, D).permute(3, 2, 1, 0, 4)
    check_outputs(op, reference, x, y, randn(2 * D, 3 * D)[::2, ::3])


@each_op
def test_gradients_with_strides_of_zero(op, reference):
    args = *randn(2, 3, 19, D), weight()
    seeds = [
        randn(*out.shape[-1:]).expand(out.shape) for out in pytree.tree_leaves(using_all(op)(*args))
    ]
    for grads in (seeds, [torch.ones(()).expand(seed.shape) for seed in seeds]):
        dense = [grad.contiguous() for grad in grads]
        torch.testing.assert_close(*(gradients(using_all(op), args, g) for g in (grads, dense)))


@each_op
def test_no_rows(op, reference):
    args = *randn(2, 3, 0, D), weight()
    check_outputs(op, reference, *args)
    check_gradients(using_all(op), using_all(reference), *args)


@each_op
def test_one_tensor_as_every_input(op, reference):
    x = weight()
    original = x.clone()
    check_outputs(op, reference, x, x, x)
    assert torch.equal(x, original)
    assert all(out.data_ptr() != x.data_ptr() for out in pytree.tree_leaves(op(x, x, x)))


@each_op
def test_offsets_beyond_32_bits(op, reference):
    """Only the pages that are touched take memory."""
    pitch = 2**31 + 8
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (2 * pitch + 2 * D)), dtype=torch.bfloat16)
    x, y = (memory.as_strided((3, D), (pitch, 1), start).copy_(randn(3, D)) for start in (0, D))
    check_outputs(op, reference, x, y, weight().bfloat16())


def test_an_optimizer_that_hides_its_updates():
    x, y, w = *randn(2, 19, D), weight().requires_grad_()
    optimizer = torch.optim.AdamW([w], lr=0.1, fused=True)
    for _ in range(3):
        check_outputs(*CASES["linear"], x, y, w)
        w.grad = torch.randn_like(w)
        optimizer.step()


def test_inference_tensors():
    with torch.inference_mode():
        x, y, w = *randn(2, 19, D), weight()
        for _ in range(2):
            for case in CASES.values():
                check_outputs(*case, x, y, w.mul_(2))


def test_aten_computes_nothing():
    """`fill_` is how these tests poison new tensors."""
    leaves = with_grad(*randn(4, 2, 19, D), weight(), *randn(2, D))
    x, y, cos, sin, w, gain, bias = leaves
    with torch.profiler.profile() as profile:
        normed, _ = ops.add_rms_norm(ops.rope(x, cos, sin), ops.softmax(y), gain)
        out = ops.linear(ops.layer_norm(normed), w, bias, "gelu")
        torch.autograd.grad(out, leaves, x.detach())
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    views = "alias as_strided atleast_1d detach expand movedim permute reshape t transpose view"
    allocations = "empty empty_like empty_strided new_empty fill_ zeros new_zeros zero_"
    dtypes = "promote_types result_type"
    copies = "clone contiguous copy_ to"
    assert {name.removeprefix("aten::") for name in names} <= set(
        f"{views} {allocations} {copies} {dtypes}".split()
    )


def test_every_kernel_is_clean_under_sim():
    args = with_grad(*randn(2, 3, 67, D), weight())
    wide = with_grad(*randn(2, 3, 4099), randn(4099))
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        outputs = everything(*args)
        outputs += [ops.softmax(wide[0]), ops.layer_norm(*wide[::2]), *ops.add_rms_norm(*wide)]
        grads = torch.autograd.grad(outputs, args + wide, outputs)
    torch.testing.assert_close(outputs[:-4], everything(*args))
    assert all(grad.isfinite().all() for grad in grads)


def test_one_dynamic_graph_trains_at_every_size():
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 19, 130):
            args = randn(3, rows, D), randn(3, rows, D), weight()
            seeds = [torch.randn_like(out) for out in everything(*args)]
            torch.testing.assert_close(*(gradients(f, args, seeds) for f in (compiled, everything)))


@pytest.mark.slow
def test_a_fork_after_a_parallel_kernel():
    """As a DataLoader's worker does, the child keeps to one thread: OpenMP's pool cannot be forked."""
    program = """
import os, signal, torch, pypto_ops
x = torch.ones(600, 600)
torch.set_num_threads(2)
torch.ops.pypto.matmul(x, x)
if os.fork() == 0:
    signal.alarm(100)
    torch.set_num_threads(1)
    os._exit(int(torch.ops.pypto.matmul(x, x).ne(600).any()))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
