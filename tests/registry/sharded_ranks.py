"""One of two ranks that compare the ops on DTensors with the ops on whole tensors."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

import pypto_ops
from pypto_ops.registry.op import OPS, public_ops
from pypto_ops.registry.samples import Layer, layer_sample

# isort: split
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

ops = torch.ops.pypto
R, S, P = Replicate(), Shard, Partial()


def linear_gelu(x, weight, bias, residual=None):
    return ops.linear(x, weight, bias, "gelu", residual)


def linear_residual(x, weight, bias, residual):
    return ops.linear(x, weight, bias, "none", residual)


def quant_matmul(a, b, *scales):
    return ops.quant_matmul((9 * a).char(), (9 * b).char(), *(x.detach() for x in scales))


def interleaved_rope(x, cos, sin):
    return ops.rope(x, cos, sin, interleaved=True)


def loss(op, reduction):
    """The last tensor becomes the targets. About half are ignored, so the ranks' counts differ."""

    def with_targets(*tensors):
        target = (2 * tensors[-1].detach()).clamp(0, 5).long()
        return op(*tensors[:-1], target, 0, reduction, 0.1)

    return with_targets


def quantize_mx(x):
    """gloo cannot gather floats of 8 bits."""
    return [y.float() for y in ops.quantize_mx(x.detach(), torch.float8_e4m3fn)]


def weight_quant_linear(x, weight, scales, bias):
    return ops.weight_quant_linear(x, (9 * weight).char(), scales.detach() / 64, None, bias)


# How many of their tensors these turn into targets, integers or scales, which get no gradient.
DETACHED = {"with_targets": 1, "weight_quant_linear": 2}

# An op, its tensors' shapes, and placements of inputs and then outputs that need no communication.
CASES = [
    (ops.add, [(5, 6), (1, 6)], [[S(0), R, S(0)], [S(1), S(1), S(1)]]),
    (ops.softmax, [(5, 6)], [[S(0), S(0)]]),
    (lambda x: ops.softmax(x, 0), [(5, 6)], [[S(1), S(1)]]),
    (ops.layer_norm, [(5, 6), (6,), (6,)], [[S(0), R, R, S(0)]]),
    (ops.rms_norm, [(2, 4, 6), (6,)], [[S(1), R, S(1)]]),
    (ops.rms_norm, [(5, 6)], [[S(0), S(0)]]),
    (ops.add_rms_norm, [(5, 6), (5, 6), (6,)], [[S(0), S(0), R, S(0), S(0)]]),
    (ops.rope, [(2, 4, 6), (4, 6), (4, 6)], [[S(0), R, R, S(0)], [S(1), S(0), S(0), S(1)]]),
    (interleaved_rope, [(2, 4, 6), (4, 6), (4, 6)], [[S(1), S(0), S(0), S(1)]]),
    (loss(ops.cross_entropy, "none"), [(2, 5, 6), (2, 5)], [[S(1), S(1), S(1)]]),
    (loss(ops.cross_entropy, "mean"), [(9, 6), (9,)], []),
    (loss(ops.linear_cross_entropy, "sum"), [(9, 4), (6, 4), (9,)], [[S(0), R, S(0), P]]),
    (loss(ops.linear_cross_entropy, "mean"), [(2, 5, 4), (6, 4), (2, 5)], []),
    (ops.matmul, [(2, 4, 6), (6, 3)], [[S(0), R, S(0)], [R, S(1), S(2)], [S(2), S(0), P]]),
    (ops.matmul, [(6,), (2, 6, 4)], [[R, S(0), S(0)], [S(0), S(1), P]]),
    (linear_gelu, [(2, 4, 6), (8, 6), (8,)], [[R, S(0), S(0), S(2)], [S(0), R, R, S(0)]]),
    (linear_residual, [(4, 6), (5, 6), (5,), (4, 1)], [[S(1), S(1), R, R, P]]),
    (
        quant_matmul,
        [(4, 6), (6, 4), (4,), (1, 4)],
        [[S(0), R, S(0), R, S(0)], [R, S(1), R, S(1), S(1)]],
    ),
    (
        quant_matmul,
        [(4, 130), (130, 256), (4, 2), (2, 2)],
        [[S(0), R, S(0), R, S(0)], [R, S(1), R, S(1), S(1)]],
    ),
    (quant_matmul, [(4, 130), (130, 200), (4, 2), (2, 2)], [[S(0), R, S(0), R, S(0)]]),
    (quantize_mx, [(4, 64)], [[S(0), S(0), S(0)]]),
    (
        weight_quant_linear,
        [(4, 64), (6, 64), (6, 2), (6,)],
        [[S(0), R, R, R, S(0)], [R, S(0), S(0), S(0), S(1)], [S(1), S(1), S(1), R, P]],
    ),
    (weight_quant_linear, [(4, 48), (6, 48), (6, 3), (6,)], []),
    (weight_quant_linear, [(4, 6), (6, 6), (6, 1), (6,)], [[S(1), S(1), R, R, P]]),
    (ops.attention, [(2, 4, 5, 8), *[(2, 2, 5, 8)] * 2, (5, 5)], [[S(1), S(1), S(1), R, S(1)]]),
    (ops.attention, [(2, 6, 5, 8), *[(2, 3, 5, 8)] * 2], [[S(0), S(0), S(0), S(0)]]),
]


def layer_case(name):
    """An op that has no case above is checked on the call in its record."""
    args = layer_sample(name, Layer(torch.float32, tokens=5, width=8, head_size=4)).arguments()
    leading = list(itertools.takewhile(torch.is_tensor, args))
    return lambda *tensors: OPS[name].call(*tensors, *args[len(leading) :]), leading, []


def run(op, tensors):
    """The outputs, and the gradients of the sum of their squares."""
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    outputs = [getattr(x, "full_tensor", x.clone)() for x in pytree.tree_leaves(op(*tensors))]
    if not outputs[0].requires_grad:
        return outputs
    leaves = [x for x in tensors if x.requires_grad]
    grads = torch.autograd.grad(sum(x.square().sum() for x in outputs), leaves, allow_unused=True)
    assert sum(x is None for x in grads) == DETACHED.get(op.__name__, 0), op
    return outputs + [getattr(x, "full_tensor", x.clone)() for x in grads if x is not None]


def distribute(mesh, tensors, placements):
    pairs = zip(tensors, placements, strict=False)
    return [distribute_tensor(x, mesh, [placement], src_data_rank=None) for x, placement in pairs]


def check(mesh, op, tensors, free_choices, is_exhaustive):
    shapes = [x.shape for x in tensors]
    for placements in free_choices:
        sharded = distribute(mesh, tensors, placements)
        with CommDebugMode() as traffic:
            outputs = pytree.tree_leaves(op(*sharded))
        assert traffic.get_total_counts() == 0, (op, placements)
        assert [x.placements[0] for x in outputs] == placements[len(shapes) :], (op, placements)

    options = [[R, *map(S, range(len(shape)))] for shape in shapes]
    # Each axis of each input is cut in turn, whether or not the op can work that way.
    alone = [
        [p if i == j else R for j in range(len(shapes))]
        for i, ps in enumerate(options)
        for p in ps[1:]
    ]
    expected = run(op, tensors)
    for placements in itertools.product(*options) if is_exhaustive else free_choices + alone:
        results = run(op, distribute(mesh, tensors, placements))
        torch.testing.assert_close(
            results,
            expected,
            rtol=1e-4,
            atol=1e-4,
            msg=lambda text, p=placements: f"{op} {p}: {text}",
        )


def check_store_kv(mesh):
    shapes = [(4, 3, 6), (4, 3, 6), (2, 5, 3, 6), (2, 5, 3, 6)]
    tensors = [*map(torch.randn, shapes), torch.tensor([7, -1, 0, 3])]
    expected = [x.clone() for x in tensors]
    ops.store_kv(*expected)
    for placements in (
        [S(1), S(1), S(2), S(2), R],
        [S(0), R, S(2), S(2), S(0)],
        [S(1), R, R, R, R],
    ):
        sharded = distribute(mesh, [x.clone() for x in tensors], placements)
        ops.store_kv(*sharded)
        torch.testing.assert_close([x.full_tensor() for x in sharded], expected, rtol=0, atol=0)
    for caches in ([S(0), S(0)], [S(2), R]):
        with pytest.raises(pypto_ops.LaunchError, match=r"cannot write to ._cache as"):
            ops.store_kv(*distribute(mesh, tensors, [R, R, *caches, R]))


def check_attention_with_options(mesh):
    def windowed(q, k, v, sinks):
        return ops.attention(q, k, v, window_size=(2, 0), softcap=2.0, sinks=sinks)

    def dropped(q, k, v):
        torch.manual_seed(1)
        return ops.attention(q, k, v, dropout_p=0.4)

    def packed(q, k, v, sinks):
        totals = torch.tensor([0, 2, 5])
        if hasattr(q, "placements"):
            (totals,) = distribute(mesh, [totals], [R])
        return ops.varlen_attention(q, k, v, totals, totals, 3, 3, sinks=sinks)

    qkv = [torch.randn(2, heads, 5, 8) for heads in (4, 2, 2)]
    check(mesh, windowed, [*qkv, torch.randn(4)], [[S(1), S(1), S(1), S(0), S(1)]], False)
    check(mesh, dropped, qkv, [], False)
    tokens = [x[0].transpose(0, 1).contiguous() for x in qkv]
    check(mesh, packed, [*tokens, torch.randn(4)], [[S(1), S(1), S(1), S(0), S(1)]], False)


if __name__ == "__main__":
    rank, store, depth = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    cases = [(op, list(map(torch.randn, shapes)), free) for op, shapes, free in CASES]
    covered = {"linear", "store_kv", "varlen_attention", *(op.__name__ for op, _, _ in CASES)}
    cases += [layer_case(op) for op in public_ops() if OPS[op].sharding and op not in covered]
    for case in cases:
        check(mesh, *case, depth == "exhaustive")
    check_store_kv(mesh)
    check_attention_with_options(mesh)
    dist.barrier()  # or one rank may close a connection that the other still uses
    dist.destroy_process_group()
    print(f"checked {len(cases)} cases")
