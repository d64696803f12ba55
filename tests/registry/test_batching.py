import itertools

import pytest
import torch
from support import randn
from torch.utils import _pytree as pytree

import pypto_ops
from pypto_ops.runtime.tally import tally

ops = torch.ops.pypto

# An op, and the shapes of one sample's tensors.
CASES = [
    (ops.add, [(4, 5), (4, 5)]),
    (ops.add, [(5,), (2, 4, 1)]),
    (ops.add, [(), (4,)]),
    (ops.matmul, [(4, 5), (2, 5, 6)]),
    (ops.matmul, [(5,), (2, 5, 6)]),
    (ops.matmul, [(2, 4, 5), (5,)]),
    (ops.matmul, [(5,), (5,)]),
    (ops.linear, [(5,), (6, 5), (6,)]),
    (lambda x, weight, extra: ops.linear(x, weight, residual=extra), [(4, 5), (6, 5), (2, 1, 6)]),
    (ops.softmax, [(4, 5)]),
    (ops.softmax, [()]),
    (lambda x: ops.softmax(x, 0), [(4, 5)]),
    (ops.layer_norm, [(4, 5), (5,), (5,)]),
    (ops.rms_norm, [(5,), (5,)]),
    (ops.add_rms_norm, [(5,), (4, 5), (5,)]),
    (ops.swiglu, [(4, 5), (5,)]),
    (ops.rope, [(2, 4, 6), (4, 6), (6,)]),
    (
        lambda a, b, scale: ops.quant_matmul(a.char(), b.char(), scale, scale),
        [(4, 5), (5, 4), (4,)],
    ),
]


@pytest.mark.parametrize(("op", "shapes"), CASES)
def test_any_choice_of_batched_arguments(op, shapes):
    for dims in itertools.product([0, -1, None], repeat=len(shapes)):
        if set(dims) == {None}:
            continue
        stacks = [randn(3, *shape) for shape in shapes]
        pairs = list(zip(stacks, dims, strict=True))
        args = [x[0] if dim is None else x.movedim(0, dim) for x, dim in pairs]
        samples = [op(*(x[0 if dim is None else i] for x, dim in pairs)) for i in range(3)]
        expected = pytree.tree_map(lambda *outs: torch.stack(outs), *samples)
        torch.testing.assert_close(torch.vmap(op, dims)(*args), expected)


def test_a_batch_of_inputs_is_one_launch():
    weight, before = randn(6, 5), tally.launches
    torch.vmap(torch.vmap(lambda x: ops.linear(x, weight)))(randn(2, 3, 4, 5))
    assert tally.launches == before + 1


def test_an_empty_batch():
    assert torch.vmap(ops.linear)(randn(0, 4, 5), randn(0, 6, 5)).shape == (0, 4, 6)


def test_backward_through_vmap():
    x, weights = randn(4, 5), randn(3, 6, 5).requires_grad_()
    torch.vmap(ops.linear, (None, 0))(x, weights).sum().backward()
    torch.testing.assert_close(weights.grad, x.sum(0).expand(3, 6, 5))


def test_the_batch_is_not_mistaken_for_a_samples_axis():
    with pytest.raises(pypto_ops.LaunchError, match="cannot multiply"):
        torch.vmap(ops.matmul)(randn(3), randn(3))
