"""Checks and operands that the tests of several ops share."""

import functools
import itertools
from types import SimpleNamespace

import torch
from support import assert_matches_eager, to_double
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_ops.registry.op import OPS
from pypto_ops.registry.samples import Layer, layer_samples

NOT_ON_TRITON = ("quantize_mx", "varlen_attention", "weight_quant_linear")


def small_layer(dtype=torch.float32, tokens=19, batch=(2,)):
    """Tests that keep to one width and head size share their kernel variants."""
    return Layer(dtype, tokens, width=72, head_size=24, batch=batch)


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


REORDERINGS = [transposed, sliced, stepped, reversed_axes]  # these keep a tensor's values
REPEATS = [repeated_rows, repeated_columns]
LAYOUTS = REORDERINGS + REPEATS


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def floats_of(outputs):
    """The outputs that can have a gradient."""
    return [x for x in pytree.tree_leaves(outputs) if is_float(x)]


def with_grad(*args, trained=None):
    """The floats among the first `trained` arguments, or among all, require gradients."""
    leading = [x.detach().requires_grad_() if is_float(x) else x for x in args[:trained]]
    return [*leading, *args[len(leading) :]]


def assert_all_match(ours, eager, exact):
    for results in zip(*map(pytree.tree_leaves, (ours, eager, exact)), strict=True):
        assert_matches_eager(*results)


def check_outputs(op, reference, *args):
    """As `check_op`, for any number of outputs."""
    assert_all_match(op(*args), reference(*args), reference(*map(to_double, args)))


def gradients(function, args, seeds, trained=None):
    args = with_grad(*args, trained=trained)
    outputs = floats_of(function(*args))
    seeds = [seed.to(out.dtype) for seed, out in zip(seeds, outputs, strict=True)]
    return torch.autograd.grad(outputs, [x for x in args[:trained] if is_float(x)], seeds)


def check_gradients(op, reference, *args, seed=torch.randn_like):
    seeds = [seed(out) for out in floats_of(reference(*args))]
    assert_all_match(
        gradients(op, args, seeds),
        gradients(reference, args, seeds),
        gradients(reference, map(to_double, args), seeds),
    )


def check_sample(sample, layout=lambda x: x, seed=0):
    """The results and gradients match the record's reference. Only ours get the `layout`."""
    device, eager = torch.get_default_device(), OPS[sample.op].eager
    for ours, *others in zip(
        sample.run(lambda x: layout(x.to(device)), seed=seed),
        sample.run(lambda x: x.to(device), eager, seed),
        sample.run(lambda x: to_double(x.to(device)), eager, seed),
        strict=True,
    ):
        assert_matches_eager(ours, *others)


def opcheck(op, *args, needs_grad=True, trained=None, **keywords):
    """`torch.library.opcheck`, and the strides of the fake, which it skips on a CPU."""
    torch.library.opcheck(op, with_grad(*args, trained=trained) if needs_grad else args, keywords)
    meta = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, keywords))
    fake, real = op(*meta[0], **meta[1]), op(*args, **keywords)
    strides = (pytree.tree_map_only(torch.Tensor, torch.Tensor.stride, x) for x in (fake, real))
    assert next(strides) == next(strides)


class PrivateCalls(TorchDispatchMode):
    """Keeps the arguments of the first call of each private op."""

    def __init__(self):
        super().__init__()
        self.args = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith("pypto::_"):
            self.args.setdefault(op.name().removeprefix("pypto::"), args)
        return op(*args, **(kwargs or {}))


def opcheck_with_private_ops(op, *args, trained=None, **keywords):
    """Also checks the ops that this call and its backward pass make, given transposed gradients."""
    opcheck(op, *args, trained=trained, **keywords)
    op = functools.partial(op, **keywords)
    seeds = [reversed_axes(torch.randn_like(out)) for out in floats_of(op(*args))]
    with PrivateCalls() as calls:
        gradients(op, args, seeds, trained)
    for name, private in calls.args.items():
        detached = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, private)
        opcheck(OPS[name].overload, *detached, needs_grad=bool(OPS[name].backward))


def check_vmap(op, *calls):
    """With any choice of batched tensors, `vmap` is a loop over the arguments of these calls."""
    choices = [(0, -1, None) if torch.is_tensor(x) else (None,) for x in calls[0]]
    for dims in itertools.product(*choices):
        if set(dims) == {None}:
            continue
        pairs = list(zip(zip(*calls, strict=True), dims, strict=True))
        args = [x[0] if dim is None else torch.stack(x).movedim(0, dim) for x, dim in pairs]
        looped = [op(*(x[0 if dim is None else i] for x, dim in pairs)) for i in range(len(calls))]
        expected = pytree.tree_map(lambda *outs: torch.stack(outs), *looped)
        torch.testing.assert_close(torch.vmap(op, dims)(*args), expected)


def check_vmap_of_shapes(op, *shapes):
    check_vmap(op, *([torch.randn(shape) for shape in shapes] for _ in range(3)))


def check_npu_peers(op, **torch_npu):
    """Given these imitations of torch_npu's ops, the benchmark's peers do what the op does."""
    record, checked = OPS[op], 0
    for sample in layer_samples(op, small_layer(batch=())).values():
        args = record.with_defaults(sample.arguments())
        expected = record.results(record.eager(*args), args)
        args = record.with_defaults(sample.arguments())
        for peer in record.npu_peers(SimpleNamespace(**torch_npu), *args).values():
            torch.testing.assert_close(record.results(peer(), args), expected)
            checked += 1
    assert checked
