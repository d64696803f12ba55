import copy
import io
import itertools

import pytest
import torch
from support import assert_matches_eager, randn
from torch import nn
from torch.utils._pytree import tree_map_only

import pypto_ops

CPU = torch.profiler.ProfilerActivity.CPU


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), tree)


EXPRESSIONS = {
    "strided views": lambda x: x.T[1:, ::2].exp() + x.unfold(0, 3, 2)[0, 1:],
    "numbers as operands": lambda x: (x.int() & 1, x % 2, 2**x, 1 - x, x.int() * 0.5),
    "tensor lists": lambda x: torch.cat(x.split(2)[::-1]),
    "several results": lambda x: tuple(x.sort(descending=True)),
    "sizes that depend on data": lambda x: (x[x > 0], x.round().unique()),
    "indices on the host": lambda x: x[torch.tensor([4, 0])],
    "a scalar on the host": lambda x: x * torch.tensor(2.0),
    "a write through a view": lambda x: (x[1].mul_(2), x),
    "an empty out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "an fp16 out": lambda x: torch.mm(x.half(), x.new_ones(6, 1).half(), out=x.new_empty(0).half()),
    "fp16 in place": lambda x: x.half().addmm_(x.half(), torch.eye(6).to(x.device).half()),
    "growth": lambda x: x[1:].resize_(9, 6)[:4],
    "conjugates": lambda x: torch.complex(x, x).conj().clone(),
    "narrow dtypes": lambda x: (x.to(torch.float8_e4m3fn).float(), x.abs().to(torch.uint16)),
    "no elements": lambda x: x[:0] @ x.T,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_ops_give_what_they_give_on_cpu(expression):
    x = torch.randn(5, 6)
    result = expression(x.npu())
    assert all(r.is_npu for r in (result if isinstance(result, tuple) else [result]))
    torch.testing.assert_close(moved(result, "cpu"), expression(x))


def test_moving_between_devices_copies():
    host = torch.zeros(3)
    device = host.npu().add_(1)
    device.cpu().add_(1)
    device.to("cpu", non_blocking=True).add_(1)
    assert (host.tolist(), device.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_what_a_real_device_refuses_is_refused():
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match=r"same device.*'other' of aten\.add\.Tensor is on cpu"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(x[0])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].copy_(x[:-1])
    with pytest.raises(RuntimeError, match="dtype"):
        x[None].half() @ x[:, None]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_16_bit_products_are_computed_in_fp32(dtype, batch):
    a, b = randn(*batch, 37, 300, dtype=dtype), randn(*batch, 300, 41, dtype=dtype)
    with torch.profiler.profile(activities=[CPU], record_shapes=True) as profiler:
        result = a.npu() @ b.npu()
    events = profiler.profiler.kineto_results.events()
    products = [e for e in events if e.name() in ("aten::mm", "aten::bmm")]
    assert products[-1].dtypes() == ["float", "float"]
    assert_matches_eager(result, a @ b, a.double() @ b.double())


def test_tensors_can_be_copied_and_saved():
    x = torch.randn(4, 3, device="npu")[1:].T
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for twin in (copy.deepcopy(x), torch.load(file)):
        assert twin.is_npu and twin.data_ptr() != x.data_ptr() and torch.equal(twin, x)


def test_a_training_step_matches_cpu():
    on_cpu = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.GELU(), nn.Linear(5, 2))
    on_npu = copy.deepcopy(on_cpu).npu()
    x = torch.randn(4, 2, 7)
    for model, batch in ((on_cpu, x), (on_npu, x.pin_memory().npu())):
        model(batch).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    torch.testing.assert_close(moved(on_npu.state_dict(), "cpu"), on_cpu.state_dict())


def test_autocast_lowers_products_and_widens_softmax():
    layer, x = nn.Linear(4, 4).npu(), torch.randn(2, 4, device="npu")
    with torch.autocast("npu", dtype=torch.bfloat16):
        y = layer(x)
        dtypes = [y.dtype, y.softmax(-1).dtype, x.relu().dtype]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    y.sum().backward()
    assert layer.bias.grad.tolist() == [2.0] * 4
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32


def test_library_ops_run_on_it_with_gradients():
    x, weight = torch.randn(9, 20), torch.randn(7, 20)
    on_npu = x.npu().requires_grad_()
    with pypto_ops.target("cpu"):
        result = torch.ops.pypto.linear(on_npu, weight.npu())
        result.sum().backward()
    torch.testing.assert_close(result.cpu(), x @ weight.T)
    torch.testing.assert_close(on_npu.grad.cpu(), weight.sum(0).expand(9, 20))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_pytorchs_own_samples_match_cpu(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    def result(op, sample, device):
        first, args, kwargs = moved((sample.input, sample.args, sample.kwargs), device)
        kwargs |= {"device": device} if "device" in kwargs else {}
        torch.manual_seed(0)
        return moved(op(first, *args, **kwargs), "cpu")

    # These give arbitrary values, need sparse tensors or CUDA, want an operand on the host,
    # or read beyond the part of a storage that `moved` copies.
    left_out = ("empty", "sparse", "jiterator", "tensor_split", "partial_views")
    for op in op_db:
        if dtype in op.supported_dtypes("cpu") and not any(
            word in op.full_name for word in left_out
        ):
            for sample in itertools.islice(op.sample_inputs("cpu", dtype), 4):
                pair = result(op, sample, "npu"), result(op, sample, "cpu")
                torch.testing.assert_close(*pair, equal_nan=True, msg=op.name)
