"""What only a real GPU can show."""

import pytest
import torch
import torch.nn.functional as F
from support import check_op

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def layer(x, weight):
    return torch.ops.pypto.softmax(torch.ops.pypto.linear(x, weight, None, "gelu"))


def reference(x, weight):
    return F.gelu(F.linear(x, weight)).softmax(-1)


@pytest.fixture
def operands():
    return tuple(torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16) / 4)


def test_tuning_leaves_the_right_result(operands, monkeypatch, tmp_path):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path))
    for _ in range(3):
        check_op(layer, reference, *operands)


def test_a_launch_follows_earlier_work_on_the_current_stream(operands):
    x, weight = operands
    expected = layer(-x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = layer(x.neg_(), weight)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_a_captured_graph_sees_new_data(operands):
    x, weight = operands
    layer(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, weight)
    x.neg_()
    graph.replay()
    assert torch.equal(out, layer(x, weight))
