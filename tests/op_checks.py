"""Checks and operands that the tests of several ops share."""

import torch
from support import assert_matches_eager, to_double
from torch.utils import _pytree as pytree


def transposed(x):
    return x.mT.contiguous().mT


def sliced(x):
    """In the middle of wider rows of NaN, as q, k and v lie in a fused projection."""
    wide = x.new_full((*x.shape[:-1], x.size(-1) + 8), torch.nan if x.is_floating_point() else 111)
    return wide[..., 3:-5].copy_(x)


def stepped(x):
    return torch.stack([x, torch.full_like(x, 111)], dim=-1)[..., 0]


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def repeated_rows(x):
    return x[..., :1, :].expand(x.shape)


def repeated_columns(x):
    return x[..., :1].expand(x.shape)


LAYOUTS = [transposed, sliced, stepped, reversed_axes, repeated_rows, repeated_columns]


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def with_grad(*args):
    return [x.detach().requires_grad_() if is_float(x) else x for x in args]


def assert_all_match(ours, eager, exact):
    for results in zip(*map(pytree.tree_leaves, (ours, eager, exact)), strict=True):
        assert_matches_eager(*results)


def check_outputs(op, reference, *args):
    """As `check_op`, for any number of outputs."""
    assert_all_match(op(*args), reference(*args), reference(*map(to_double, args)))


def gradients(function, args, seeds):
    args = with_grad(*args)
    outputs = pytree.tree_leaves(function(*args))
    seeds = [seed.to(out.dtype) for seed, out in zip(seeds, outputs, strict=True)]
    return torch.autograd.grad(outputs, [x for x in args if is_float(x)], seeds)


def check_gradients(op, reference, *args, seed=torch.randn_like):
    seeds = [seed(out) for out in pytree.tree_leaves(reference(*args))]
    assert_all_match(
        gradients(op, args, seeds),
        gradients(reference, args, seeds),
        gradients(reference, map(to_double, args), seeds),
    )


def opcheck(op, *args):
    """`torch.library.opcheck`, and the strides of the fake, which it skips on a CPU."""
    torch.library.opcheck(op, with_grad(*args))
    fake = op(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args))
    real = op(*args)
    assert pytree.tree_map(torch.Tensor.stride, fake) == pytree.tree_map(torch.Tensor.stride, real)
