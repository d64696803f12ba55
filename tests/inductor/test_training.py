"""A small GPT, trained in one process and in two."""

import socket
from pathlib import Path

import pytest
import torch
from inductor.gpt import GPT, batches, train
from inductor.harness import assert_no_aten_products, profiled, run_python
from inductor.ranks import STEPS, WIDTH
from support import assert_matches_eager

pytestmark = pytest.mark.slow


def assert_ran_on_our_kernels(calls):
    assert calls["pypto::_attention_forward"] == calls["pypto::_attention_backward"] == 2
    assert calls["pypto::fused"] == 3 * 13
    assert_no_aten_products(calls)


def test_fifty_steps_follow_eagers_losses():
    data, compiled = batches(50), torch.compile(GPT(), backend="pypto", fullgraph=True)
    losses = train(compiled, data)
    torch.testing.assert_close(losses, train(GPT(), data), rtol=1e-4, atol=0)
    assert losses[-1] < losses[0] / 3
    assert_ran_on_our_kernels(profiled(train, compiled, data[:1])[1])


def test_gradients_under_autocast():
    def gradients(model, mixed=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss = model(batches(1)[0])
        return torch.autograd.grad(loss, list(model.parameters()))

    compiled = torch.compile(GPT(), backend="pypto", fullgraph=True)
    results = gradients(compiled), gradients(GPT()), gradients(GPT().double(), mixed=False)
    for ours, eager, exact in zip(*results, strict=True):
        assert_matches_eager(ours, eager, exact)
    assert_ran_on_our_kernels(profiled(gradients, compiled)[1])


@pytest.mark.parametrize("kind", ["ddp", "tp"])
def test_two_ranks_match_one_process(kind, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    run_python(Path(__file__).with_name("ranks.py"), kind, tmp_path, GLOO_SOCKET_IFNAME=loopback)
    (first, calls), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close((first + second) / 2, train(GPT(WIDTH), batches(STEPS)))
    assert_ran_on_our_kernels(calls)
