"""Inputs and circumstances that have broken other kernel libraries, for every op."""

import dataclasses
import itertools
import math
import mmap
import subprocess
import sys

import pytest
import torch
import torch.fx.experimental._config
from op_checks import check_outputs, check_sample, gradients, is_float, small_layer, with_grad
from support import assert_matches_eager, randn, to_double
from torch.utils import _pytree as pytree

from pypto_ops.registry.checks import INDEX_DTYPES
from pypto_ops.registry.op import OPS, public_ops
from pypto_ops.registry.samples import Operand, layer_sample

ops = torch.ops.pypto
every_op = pytest.mark.parametrize("op", public_ops())


def cropped(x):
    """Inside a tensor that is longer along each leading axis."""
    larger = x.new_zeros([size + 1 for size in x.shape[:-1]] + [x.size(-1)])
    return larger[(slice(1, None),) * (x.dim() - 1)].copy_(x)


def leading_axes_reversed(x):
    axes = [*reversed(range(x.dim() - 1)), x.dim() - 1]
    return x.permute(axes).contiguous().permute(axes)


def spaced(x):
    """With gaps along every axis."""
    return x.new_zeros([2 * size for size in x.shape])[(slice(None, None, 2),) * x.dim()].copy_(x)


@every_op
def test_leading_axes_that_do_not_collapse_and_a_strided_weight(op):
    layouts = itertools.cycle([cropped, leading_axes_reversed])
    sample = layer_sample(op, small_layer(tokens=5, batch=(2, 3, 2)))
    check_sample(sample, lambda x: next(layouts)(x) if x.dim() > 2 else spaced(x))


@pytest.mark.parametrize("op", [op for op in public_ops() if any(OPS[op].trained)])
def test_gradients_with_strides_of_zero(op):
    function, args = OPS[op].call, layer_sample(op, small_layer()).arguments()
    outputs = filter(is_float, pytree.tree_leaves(function(*args)))
    seeds = [randn(*out.shape[-1:]).expand(out.shape) for out in outputs]
    for grads in (seeds, [torch.ones(()).expand(seed.shape) for seed in seeds]):
        dense = [grad.contiguous() for grad in grads]
        results = (gradients(function, args, g, max(OPS[op].trained)) for g in (grads, dense))
        torch.testing.assert_close(*results)


@every_op
def test_no_rows(op):
    check_sample(layer_sample(op, small_layer(tokens=0)))


@pytest.mark.parametrize("op", [op for op in public_ops() if not OPS[op].written])
def test_one_tensor_as_every_input_of_its_shape(op):
    record, sample = OPS[op], layer_sample(op, small_layer(tokens=72, batch=()))
    kinds = [(x.shape, x.dtype) if isinstance(x, Operand) else x for x in sample.args]
    made = dict(zip(kinds, sample.arguments(), strict=True))
    args = [made[kind] for kind in kinds]
    tensors = [x for x in args if torch.is_tensor(x)]
    originals = [x.clone() for x in tensors]
    check_outputs(record.call, record.eager, *args)
    assert all(map(torch.equal, tensors, originals))
    addresses = {x.data_ptr() for x in tensors}
    assert all(x.data_ptr() not in addresses for x in pytree.tree_leaves(record.call(*args)))


@every_op
def test_offsets_beyond_32_bits(op):
    """Only the pages that are touched take memory."""
    pitch, moved = 2**31 + 8, []

    def far_apart(x):
        if x.dim() < 2 or 3 not in x.shape[:-1] or x.dtype in INDEX_DTYPES:
            return x
        strides = list(x.stride())
        strides[x.shape.index(3)] = pitch
        memory = mmap.mmap(-1, x.itemsize * (2 * pitch + math.prod(x.shape)))
        moved.append(torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides))
        return moved[-1].copy_(x)

    sample = layer_sample(op, small_layer(torch.bfloat16, tokens=3, batch=()))
    check_sample(dataclasses.replace(sample, trained=0), far_apart)
    assert moved


@every_op
def test_inference_tensors_that_change_between_calls(op):
    record = OPS[op]

    def results(function, args):
        return record.results(function(*args), args)

    with torch.inference_mode():
        args = layer_sample(op, small_layer()).arguments()
        for _ in range(2):
            for x in filter(is_float, args):
                x.mul_(2)
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, args)
            eager, exact = (
                results(record.eager, copies),
                results(record.eager, [*map(to_double, args)]),
            )
            for three in zip(results(record.call, args), eager, exact, strict=True):
                assert_matches_eager(*three)


def test_aten_computes_nothing():
    """`fill_` is how these tests poison new tensors."""
    leaves = with_grad(*randn(4, 2, 19, 72), randn(72, 72), *randn(2, 72))
    x, y, cos, sin, w, gain, bias = leaves
    with torch.profiler.profile() as profile:
        normed, _ = ops.add_rms_norm(ops.rope(x, cos, sin), ops.softmax(y), gain)
        out = ops.linear(ops.layer_norm(normed), w, bias, "gelu")
        torch.autograd.grad(out, leaves, x.detach())
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    views = "alias as_strided atleast_1d detach expand mT movedim permute reshape t transpose view"
    allocations = "empty empty_like empty_strided new_empty fill_ zeros new_zeros zero_"
    dtypes = "promote_types result_type"
    copies = "clone contiguous copy_ to"
    assert {name.removeprefix("aten::") for name in names} <= set(
        f"{views} {allocations} {copies} {dtypes}".split()
    )


@every_op
@torch.fx.experimental._config.patch(use_duck_shape=False)  # sizes here are equal only by chance
def test_one_dynamic_graph_trains_at_every_size(op):
    torch.compiler.reset()
    function = OPS[op].overload
    graph = torch.compile(
        lambda args, keywords: function(*args, **keywords),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )

    def compiled(*args):
        return graph(*OPS[op].with_keywords(args))

    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 19, 130):
            sample = layer_sample(op, small_layer(tokens=tokens))
            torch.testing.assert_close(sample.run(op=compiled), sample.run())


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
