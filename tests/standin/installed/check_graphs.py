"""`torch.npu.NPUGraph`."""

import pytest
import torch
import torch.nn.functional as F
from support import randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.runtime.tally import tally


def captured(function, *args, graph=None, **options):
    graph = graph or torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        assert torch.npu.is_current_stream_capturing()
        result = function(*args)
    assert not torch.npu.is_current_stream_capturing()
    return graph, result


def test_nothing_happens_until_a_replay_which_sees_new_data():
    x, total = torch.ones(3, device="npu"), torch.zeros(3, device="npu")
    graph, result = captured(lambda: total.add_(x * 2).cumsum(0) + torch.arange(3, device="npu"))
    assert total.tolist() == [0, 0, 0] and result.isnan().all()
    graph.replay()
    x.copy_(torch.tensor([1.0, 2.0, 3.0]))
    graph.replay()
    assert total.tolist() == [4, 6, 8] and result.tolist() == [4, 11, 20]


def test_arguments_go_by_value():
    x, scale = torch.ones(4, device="npu"), torch.tensor(2.0)
    graph, result = captured(torch.mul, x, scale)
    scale.fill_(5)
    x.data = torch.zeros(2, device="npu")
    graph.replay()
    assert result.tolist() == [2] * 4


def test_data_is_not_read_during_the_capture():
    table, ids = torch.arange(6.0).view(3, 2).npu(), torch.tensor([99]).npu()
    graph, result = captured(lambda: F.embedding(ids, table)[:, ids & 1])
    ids.fill_(1)
    graph.replay()
    assert result.tolist() == [[3]]


def test_each_replay_draws_new_random_numbers():
    graph, result = captured(F.dropout, torch.ones(200, device="npu"))
    graph.replay()
    first = result.clone()
    graph.replay()
    assert set(result.tolist()) == {0, 2} and not torch.equal(first, result)


@pytest.mark.parametrize(
    "expression",
    [
        *("x.sum().item()", "x.cpu()", "x.tolist()", "bool(x[0])", "x.nonzero()", "x[x > 0]"),
        *("torch.equal(x, x)", "torch.ones(2).npu()", "torch.npu.synchronize()"),
        "torch.npu.current_stream().synchronize()",
    ],
)
def test_waiting_for_the_device_is_refused(expression):
    graph, x = torch.npu.NPUGraph(), torch.ones(2, device="npu")
    with pytest.raises(pypto_ops.LaunchError, match="while an NPUGraph is being captured"):
        captured(eval, expression, {"x": x, "torch": torch}, graph=graph)
    assert x.sum().item() == 2
    with pytest.raises(pypto_ops.LaunchError, match="no finished capture"):
        graph.replay()


def test_a_copy_that_does_not_block_is_replayed():
    staged = torch.ones(2).pin_memory()
    graph, result = captured(lambda: staged.to("npu", non_blocking=True) + 1)
    staged.fill_(4)
    graph.replay()
    assert result.tolist() == [5, 5]


def test_only_streams_that_join_are_captured():
    joined, apart = torch.npu.Stream(), torch.npu.Stream()
    x, y = torch.zeros(2, 1, device="npu")

    def work():
        joined.wait_stream(torch.npu.current_stream())
        for stream, tensor in ((joined, x), (apart, y)):
            with torch.npu.stream(stream):
                tensor.add_(1)
        torch.npu.current_stream().wait_stream(joined)

    graph, _ = captured(work)
    assert (x.item(), y.item()) == (0, 1)
    graph.replay()
    assert (x.item(), y.item()) == (1, 1)


def test_misuse_is_refused():
    with pytest.raises(pypto_ops.LaunchError, match="default stream"):
        torch.npu.NPUGraph().capture_begin()
    graph, _ = captured(lambda: None)
    with pytest.raises(pypto_ops.LaunchError, match="holds a capture already"):
        captured(lambda: None, graph=graph)
    assert torch.npu.current_stream() is torch.npu.default_stream()
    assert captured(lambda: None, pool=graph.pool())[0].pool() == graph.pool()


@pl.jit(auto_mutex=True)
def scale(x: pl.Tensor[[1, 64], pl.DT_FP32], factor: pl.DT_FP32):
    kind = pl.TileType(shape=[1, 64], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
    tiles = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0])
    with pl.section_vector():
        tile = tiles.next()
        pl.load(tile, x, [0, 0])
        pl.mul(tile, tile, factor)
        pl.store(x, tile, [0, 0])


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_kernels_and_ops_are_captured(target):
    x = torch.ones(1, 64, device="npu")

    def work():
        scale[torch.npu.current_stream(), 1](x, 3.0)
        return torch.ops.pypto.add(x, x)

    with pypto_ops.target(target):
        for _ in range(3):  # so that the op has a plan to repeat
            torch.ops.pypto.add(x, x)
        before = tally.launches
        graph, result = captured(work)
    assert tally.launches == before and x.unique().tolist() == [1]
    graph.replay()
    graph.replay()
    assert tally.launches == before + 4 and result.unique().tolist() == [18]


def test_a_training_step_is_captured():
    x, weight = randn(2, 2, 5, 8).npu(), randn(8, 8).npu().requires_grad_()

    def step():
        q = F.layer_norm(F.linear(x, weight), (8,))
        loss = F.scaled_dot_product_attention(q, x, x, is_causal=True).square().mean()
        return torch.autograd.grad(loss, weight)[0]

    graph, grad = captured(step)
    x.mul_(2)
    graph.replay()
    torch.testing.assert_close(grad, step())
