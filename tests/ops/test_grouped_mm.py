import pytest
import torch
import torch.nn.functional as F
from op_checks import check_gradients, check_npu_peers, check_outputs, gradients, transposed
from support import randn, whole

import pypto_ops
from pypto_ops.planning.policy.base import Policy
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.simulation import SimTarget

grouped_mm, reference = torch.ops.pypto.grouped_mm, OPS["grouped_mm"].reference


def operands(sizes, k=40, n=24, unused=0, make=whole, dtype=torch.float32):
    """Idle experts' weights are NaN, and so are the rows past the last group."""
    sizes = torch.tensor(sizes, dtype=torch.int64)
    used = int(sizes.sum())
    a, b = make(used + unused, k, dtype=dtype), make(len(sizes), k, n, dtype=dtype)
    a[used:], b[sizes == 0] = torch.nan, torch.nan
    return a, b, sizes.cumsum(0)


def check_exactly(*args):
    expected = reference(*args)
    assert torch.equal(grouped_mm(*args), expected)
    seeds = [whole(*expected.shape)]
    assert all(map(torch.equal, *(gradients(op, args, seeds) for op in (grouped_mm, reference))))


def test_the_reference_is_torchs():
    a, b, offs = operands([16, 0, 24], k=32, n=16, dtype=torch.bfloat16)
    assert torch.equal(reference(a, b, offs), F.grouped_mm(a, b, offs=offs.int()))


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize(
    ("sizes", "k", "n", "unused"),
    [
        ([0, 513, 1, 0, 0, 256, 129, 0], 150, 270, 300),
        ([1, 0, 0] * 100, 9, 5, 0),
        ([3, 2], 1, 1, 1),
        ([1], 300, 1, 0),
        ([0, 0], 7, 5, 19),
        ([0, 0], 7, 5, 0),
        ([3, 2], 0, 5, 0),
        ([3, 2], 7, 0, 0),
    ],
)
def test_awkward_groups_and_sizes(sizes, k, n, unused, layout):
    a, b, offs = operands(sizes, k, n, unused)
    check_exactly(a, layout(b), offs)


def test_no_experts():
    assert torch.equal(grouped_mm(*operands([], n=5, unused=3)), torch.zeros(3, 5))


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("cores", [1, 5])
def test_each_core_takes_tiles_of_several_groups(cores, monkeypatch):
    monkeypatch.setattr(SimTarget, "workers", lambda *_: cores)
    with pypto_ops.target("sim"):
        check_exactly(*operands([300, 0, 7, 600], n=600, unused=9))


@pytest.mark.slow
@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    a, b, offs = operands([700, 0, 33, 1], 530, 290, 5, randn, dtype)
    check_outputs(grouped_mm, reference, a, transposed(b), offs.int())
    check_gradients(grouped_mm, reference, a, transposed(b), offs.int())


def test_on_triton():
    pytest.importorskip("triton")
    a, b, offs = operands([0, 150, 1, 0, 70], k=70, n=90, unused=70)
    with pypto_ops.target("triton"):
        check_exactly(a, transposed(b), offs)


def test_an_idle_experts_weights_are_not_loaded():
    def loads(sizes):
        with pypto_ops.profile() as profile:
            grouped_mm(*operands(sizes))
        return sum(x.op.definition.name == "load" for x in profile.launches[0].spans)

    assert 4 * loads([0, 4, 0, 0]) == loads([1, 1, 1, 1]) > 0


@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_the_weights_gradient_has_their_layout(layout):
    a, b, offs = operands([5, 3])
    _, grad = gradients(grouped_mm, (a, layout(b), offs), [randn(8, 24)])
    assert grad.stride() == layout(b).stride()


BAD_OFFS = [[-1, 4, 8], [5, 4, 8], [2, 4, 9], [2, 2**32 + 4, 8]]


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("offs", BAD_OFFS, ids=str)
def test_bad_totals_are_an_error_on_any_call(offs):
    a, b, good = operands([2, 2, 4])
    for _ in range(3):
        grouped_mm(a, b, good)
    with pytest.raises(pypto_ops.LaunchError, match="offs is negative, falls, or passes"):
        grouped_mm(a, b, torch.tensor(offs))


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("offs", BAD_OFFS, ids=str)
def test_without_traps_bad_totals_are_clamped(offs, monkeypatch):
    """`cpu` would report any access outside a tensor."""
    monkeypatch.setattr(Policy, "can_trap", False)
    (a, b, _), offs = operands([2, 2, 4]), torch.tensor(offs)
    assert torch.equal(grouped_mm(a, b, offs), reference(a, b, offs.clamp(0, 8).cummax(0).values))
    assert all(x.isfinite().all() for x in gradients(grouped_mm, (a, b, offs), [randn(8, 24)]))


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda a: a[:, 1:], r"got \[8, 39\]"),
        (1, lambda b: b[0], r"needs a \[T, K\], b \[E, K, N\]"),
        (1, torch.Tensor.half, "b is torch.float16"),
        (2, lambda offs: offs[1:], r"offs \[E\]"),
        (2, torch.Tensor.float, "offs in int32 or int64"),
    ],
)
def test_bad_operands(position, spoil, message):
    args = list(operands([5, 3]))
    args[position] = spoil(args[position])
    with pytest.raises(pypto_ops.LaunchError, match=message):
        grouped_mm(*args)


def test_autocast():
    a, b, offs = operands([5, 3], make=randn)
    with torch.autocast("cpu", torch.bfloat16):
        out = grouped_mm(a, transposed(b), offs)
    assert torch.equal(out, grouped_mm(a.bfloat16(), transposed(b).bfloat16(), offs))


def test_the_npu_peer():
    def grouped_matmul(x, weight, *, group_list, split_item=0, group_type=None, group_list_type=0):
        assert (group_list.dtype, split_item, group_type, group_list_type) == (torch.int64, 2, 0, 0)
        return [reference(*x, *weight, group_list)]

    check_npu_peers("grouped_mm", npu_grouped_matmul=grouped_matmul)
