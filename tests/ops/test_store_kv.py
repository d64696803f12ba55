import pytest
import torch
from op_checks import (
    check_npu_peers,
    reversed_axes,
    sliced,
    stepped,
    transposed,
)
from support import randn

import pypto_ops
from pypto_ops.registry.op import OPS

store_kv, reference = torch.ops.pypto.store_kv, OPS["store_kv"].reference


def operands(tokens=7, heads=3, size=20, value_size=20, pages=4, page_size=5):
    k, v = randn(tokens, heads, size), randn(tokens, heads, value_size)
    caches = randn(pages, page_size, heads, size), randn(pages, page_size, heads, value_size)
    slots = torch.randperm(pages * page_size)[:tokens]
    slots[1::3] = torch.randint(-9, 0, slots[1::3].shape)
    return [k, v, *caches, slots]


def check(args, op=store_kv):
    expected = [x.clone() for x in args]
    reference(*expected)
    assert op(*args) is None
    assert all(map(torch.equal, args, expected))


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("layout", [torch.clone, transposed, sliced, stepped, reversed_axes])
def test_calls_one_to_four_each_write_their_own_slots(layout):
    for _ in range(4):
        check([layout(x) if x.dim() > 1 else x.repeat_interleave(2)[::2] for x in operands()])


@pytest.mark.parametrize(
    "sizes",
    [{"tokens": 0}, {"heads": 0}, {"value_size": 0}, {"heads": 17, "size": 1100, "value_size": 1}],
    ids=str,
)
def test_awkward_sizes(sizes):
    check(operands(**sizes))


def test_many_tokens_on_many_cores_do_not_race():
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check(operands(tokens=90, heads=2, size=128, pages=7, page_size=16))


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_the_caches_may_be_halves_of_one_tensor(axis):
    for _ in range(4):
        k, v, *caches, slots = operands()
        check([k, v, *torch.stack(caches, axis).unbind(axis), slots])


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("slot", [20, 2**32 + 1])
def test_a_slot_past_the_end_is_an_error_even_if_the_storage_goes_on(slot):
    k, v, k_cache, v_cache, slots = operands(pages=5)
    before, slots = k_cache[4].clone(), slots.where(slots < 20, -1)
    for _ in range(3):
        store_kv(k, v, k_cache[:4], v_cache[:4], slots)
    slots[2] = slot
    with pytest.raises(pypto_ops.LaunchError, match="past the end of the caches"):
        store_kv(k, v, k_cache[:4], v_cache[:4], slots)
    assert torch.equal(k_cache[4], before)


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda k: k[1:], r"got \[6, 3, 20\]"),
        (3, lambda cache: cache[:, :, 1:], r"needs k \[T, H, D\]"),
        (2, torch.Tensor.half, "k_cache is torch.float16"),
        (4, torch.Tensor.float, "slots in int32 or int64"),
        (2, lambda cache: cache[:1].expand(cache.shape), "k_cache: .* share their memory"),
        (1, torch.Tensor.requires_grad_, "v requires grad"),
    ],
)
def test_bad_operands(position, spoil, message):
    args = operands()
    args[position] = spoil(args[position])
    with pytest.raises(pypto_ops.LaunchError, match=message):
        store_kv(*args)


def test_autograd_notices_each_write():
    for _ in range(4):
        args = operands()
        loss = (torch.ones((), requires_grad=True) * args[2]).sum()
        store_kv(*args)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    compiled = torch.compile(lambda *args: store_kv(*args), backend="pypto", dynamic=dynamic)
    for _ in range(4):
        check(operands(), compiled)


def test_the_npu_peer():
    def scatter(*args, cache_mode="PA_NZ"):
        assert cache_mode == "Norm"
        reference(*args)

    check_npu_peers("store_kv", npu_scatter_pa_kv_cache=scatter)


@pytest.mark.usefixtures("host_target")
def test_tokens_can_move_within_their_cache():
    k, v, k_cache, v_cache, _ = operands(tokens=4)
    for _ in range(4):  # other calls leave a plan that must not be run on these as they are
        check([k, v, k_cache, v_cache, torch.arange(4)])
    expected = k_cache[0, :4].clone(), v_cache[0, :4].clone()
    store_kv(k_cache[0, :4], v_cache[0, :4], k_cache, v_cache, torch.arange(1, 5))
    assert torch.equal(k_cache[0, 1:], expected[0]) and torch.equal(v_cache[0, 1:], expected[1])
