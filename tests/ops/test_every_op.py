"""What holds for every op. The calls and references come from the ops' records."""

import dataclasses

import pytest
import torch
from op_checks import (
    REORDERINGS,
    REPEATS,
    PrivateCalls,
    check_sample,
    check_vmap,
    opcheck,
    opcheck_with_private_ops,
    reversed_axes,
    small_layer,
    stepped,
)
from support import FLOATS

import pypto_ops
from pypto_ops.registry.op import OPS, public_ops
from pypto_ops.registry.samples import Layer, few_samples, layer_sample, layer_samples, samples_of
from pypto_ops.runtime.emit import rehearsal

every_op = pytest.mark.parametrize("op", public_ops())


@every_op
@pytest.mark.usefixtures("each_device", "fresh_plans")
def test_calls_one_to_four_match_eager_on_new_data(op):
    """The first call makes a plan, the second finds it, and the engine runs the later ones."""
    sample = layer_sample(op, small_layer())
    for trained in dict.fromkeys([0, sample.trained]):
        for seed in range(4):
            check_sample(dataclasses.replace(sample, trained=trained), seed=seed)


@every_op
@pytest.mark.slow
@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_layer_call_matches_eager(op, dtype):
    for sample in layer_samples(op, small_layer(dtype)).values():
        check_sample(sample)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [x for op in public_ops() for x in few_samples(op)], ids=str)
def test_the_selftests_calls_match_eager(sample):
    check_sample(sample)


@every_op
def test_the_fake_takes_every_sample_and_agrees_with_the_reference(op):
    for sample in dict.fromkeys(dataclasses.replace(x, trained=0) for x in samples_of(op)):
        fake, eager = sample.run(lambda x: x.to("meta")), sample.run(op=OPS[op].eager)
        assert [(x.shape, x.dtype) for x in fake] == [(x.shape, x.dtype) for x in eager], sample


@every_op
@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("layout", REORDERINGS)
def test_strides(op, layout):
    sample = layer_sample(op, small_layer(tokens=9, batch=(2, 3)))
    check_sample(sample, lambda x: layout(x) if x.dim() > 1 else stepped(x))


@every_op
@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("layout", REPEATS)
def test_strides_of_zero(op, layout):
    """Such rows make some results all rounding error, so the peer is the op on dense copies."""
    record, sample = OPS[op], layer_sample(op, small_layer(tokens=9, batch=(2, 3)))

    def results(then):
        args = sample.arguments(lambda x: x.to(torch.get_default_device()))
        for at, x in enumerate(args):
            if torch.is_tensor(x) and x.dim() > 1 and at not in record.written:
                args[at] = then(layout(x))
        return record.results(record.call(*args), args)

    torch.testing.assert_close(results(lambda x: x), results(torch.Tensor.contiguous))


@every_op
def test_the_kernels_are_clean_under_sim(op):
    sample = layer_sample(op, small_layer(tokens=67, batch=(3,)))
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        results = sample.run()
    count = len(dataclasses.replace(sample, trained=0).run())
    torch.testing.assert_close(results[:count], sample.run()[:count])
    assert all(grad.isfinite().all() for grad in results[count:])


@every_op
@pytest.mark.usefixtures("each_device")
def test_opcheck(op):
    record, checked = OPS[op], set()
    for sample in layer_samples(op, small_layer(tokens=5)).values():
        with rehearsal("cpu"), PrivateCalls() as calls:
            sample.run()
        if {op, *calls.args} <= checked:
            continue
        checked |= {op, *calls.args}
        args = sample.arguments(lambda x: reversed_axes(x.to(torch.get_default_device())))
        args, keywords = record.with_keywords(args)
        if sample.trained:
            opcheck_with_private_ops(record.overload, *args, trained=sample.trained, **keywords)
        else:
            opcheck(record.overload, *args, needs_grad=False, **keywords)


def gemmas_norm():
    """Only the backend calls it, so no public op's sample reaches it."""
    args = torch.randn(5, 72, requires_grad=True), torch.randn(72, requires_grad=True), 1e-6
    return torch.ops.pypto._rms_norm_plus_one.default, *args


def test_opcheck_of_gemmas_norm():
    opcheck_with_private_ops(*gemmas_norm(), trained=2)


def test_opcheck_reaches_every_private_op():
    with rehearsal("cpu"), PrivateCalls() as calls:
        norm, *args = gemmas_norm()
        norm(*args).sum().backward()
        for op in public_ops():
            for sample in layer_samples(op, small_layer()).values():
                sample.run()
    names = (name.split("::") for name in torch._C._dispatch_get_all_op_names())
    registered = {name for space, name in names if space == "pypto"}
    # The backend's ops take specs, and are checked with the backend.
    assert registered == {*public_ops(), *calls.args, "fused", "_fused_siblings", "_fused_into"}


@every_op
def test_vmap(op):
    record, sample = OPS[op], layer_sample(op, Layer(torch.float32, 4, 24, head_size=24))
    calls = [sample.arguments(seed=seed) for seed in range(3)]
    if not record.written:
        check_vmap(record.call, *calls)
        return
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        torch.vmap(lambda x: record.overload(x, *calls[0][1:]) or x)(calls[0][0][None])
