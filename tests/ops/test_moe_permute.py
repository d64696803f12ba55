import pytest
import torch
import torch.nn.functional as F
from op_checks import check_gradients, check_npu_peers, check_outputs, gradients, with_grad
from support import randn, whole

import pypto_ops
from pypto_ops.planning.policy.base import Policy
from pypto_ops.registry.op import OPS

ops = torch.ops.pypto
moe_permute, reference = ops.moe_permute, OPS["moe_permute"].reference


def check_exactly(x, experts, count):
    expected = reference(x, experts, count)
    assert all(map(torch.equal, moe_permute(x, experts, count), expected))
    seeds = [whole(*expected[0].shape)]
    grads = (gradients(op, (x, experts, count), seeds) for op in (moe_permute, reference))
    assert all(map(torch.equal, *grads))


def test_an_example():
    x, experts = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[3, 0], [0, 1], [3, 0]])
    rows, offs, index = moe_permute(x, experts, 5)
    assert rows.flatten().tolist() == [1, 2, 3, 2, 1, 3]
    assert (offs.tolist(), index.tolist()) == ([3, 4, 4, 6, 6], [[4, 0], [1, 3], [5, 2]])


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(
    ("tokens", "top_k", "count", "width"),
    [
        (61, 3, 32, 1500),
        (5, 2, 1024, 8200),
        (300, 7, 257, 3),
        (2, 1024, 3, 1),
        (9, 1, 1, 5),
        (9, 2, 4, 0),
        (9, 0, 4, 5),
        (0, 2, 4, 5),
    ],
)
def test_awkward_sizes(tokens, top_k, count, width):
    check_exactly(whole(tokens, width), torch.randint(count, (tokens, top_k)), count)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("expert", [0, 6])
def test_one_expert_gets_every_token(expert):
    check_exactly(whole(40, 2000), torch.full((40, 2), expert, dtype=torch.int32), 7)


BAD_EXPERTS = [-1, 4, 2**32 + 1, -(2**63)]


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("expert", BAD_EXPERTS)
def test_an_expert_out_of_range_is_an_error_on_any_call(expert):
    x, experts = randn(9, 5), torch.randint(4, (9, 2))
    for _ in range(3):
        moe_permute(x, experts, 4)
    experts[7, 1] = expert
    with pytest.raises(pypto_ops.LaunchError, match="not below num_experts"):
        moe_permute(x, experts, 4)


@pytest.mark.usefixtures("fresh_plans")
def test_without_traps_a_bad_expert_counts_as_the_nearest(monkeypatch):
    monkeypatch.setattr(Policy, "can_trap", False)
    x, experts = randn(9, 5), torch.randint(4, (9, 2))
    experts[2:6, 0] = torch.tensor(BAD_EXPERTS)
    assert all(map(torch.equal, moe_permute(x, experts, 4), reference(x, experts.clamp(0, 3), 4)))


@pytest.mark.parametrize(
    ("shape", "dtype", "count", "message"),
    [
        ((8, 2), torch.int64, 4, r"got \[9, 5\] and \[8, 2\]"),
        ((9,), torch.int64, 4, r"experts \[T, k\]"),
        ((9, 2), torch.int16, 4, "experts in int32 or int64"),
        ((9, 2), torch.int64, 0, "num_experts from 1 to 1024"),
        ((9, 2), torch.int64, 1025, "num_experts from 1 to 1024"),
        ((9, 1025), torch.int64, 4, "at most 1024 experts for each token"),
    ],
)
def test_bad_operands(shape, dtype, count, message):
    with pytest.raises(pypto_ops.LaunchError, match=message):
        moe_permute(randn(9, 5), torch.zeros(shape, dtype=dtype), count)


def test_the_npu_peer():
    def permute(tokens, indices, num_out_tokens=None, padded_mode=False):
        order = indices.flatten().argsort(stable=True)
        return tokens[order // indices.size(1)], order.argsort().int()

    check_npu_peers("moe_permute", npu_moe_token_permute=permute)


class Experts(torch.nn.Module):
    """The layer of docs/experts.md."""

    def forward(self, x, experts, weights, gate_up, down):
        rows, offs, index = ops.moe_permute(x, experts, gate_up.size(0))
        gate, up = ops.grouped_mm(rows, gate_up.mT, offs).chunk(2, -1)
        rows = ops.grouped_mm(ops.swiglu(gate, up), down.mT, offs)
        return ops.moe_unpermute(rows, index, weights)


def every_expert_on_every_token(x, experts, weights, gate_up, down):
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    results = (F.silu(gate) * up) @ down.mT
    return (results[experts, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


def layer_operands(tokens):
    weights, experts = randn(tokens, 6).softmax(-1).topk(2)
    return randn(tokens, 72), experts, weights, randn(6, 80, 72) / 8, randn(6, 72, 40) / 6


def test_a_layer_trains():
    check_outputs(Experts(), every_expert_on_every_token, *layer_operands(33))
    check_gradients(Experts(), every_expert_on_every_token, *layer_operands(33))


def test_choices_of_an_extra_expert_are_dropped():
    x, b, weights, experts = whole(9, 5), whole(3, 5, 4), whole(9, 2), torch.randint(4, (9, 2))
    rows, offs, index = moe_permute(x, experts, 4)
    out = ops.moe_unpermute(ops.grouped_mm(rows, b, offs[:-1]), index, weights)
    padded = torch.cat([b, torch.zeros(1, 5, 4)])
    assert torch.equal(out, torch.einsum("th,tkhn,tk->tn", x, padded[experts], weights))


def test_an_exported_layer_takes_any_routing_and_any_number_of_tokens():
    shapes = [{0: torch.export.Dim("tokens")}] * 3 + [None] * 2
    exported = torch.export.export(Experts(), layer_operands(33), dynamic_shapes=shapes).module()
    args = layer_operands(12)
    assert torch.equal(exported(*args), Experts()(*args))


@pytest.mark.slow
def test_a_compiled_layer_trains():
    compiled = torch.compile(Experts(), backend="pypto", fullgraph=True, dynamic=True)
    for tokens in (33, 12):
        args, seeds = with_grad(*layer_operands(tokens)), [randn(tokens, 72)]
        torch.testing.assert_close(*(gradients(f, args, seeds) for f in (compiled, Experts())))
