"""Graphs that run op by op: on npu tensors, and in exported programs."""

from pathlib import Path

import pytest
import torch
from inductor.harness import (
    assert_no_aten_products,
    assert_same_results,
    explain_and_check,
    profiled,
    run_python,
    run_script,
)
from support import randn

import pypto_ops
from pypto_ops.cli.demo import Block


def run_on_npu(*args, **environment):
    args = [Path(__file__).with_name(x) if x.endswith(".py") else x for x in args]
    pytest_args = "-q", "--show-capture=no", *args
    run_python("-m", "pypto_ops", "run", "-m", "pytest", *pytest_args, **environment)


@pytest.mark.time_limit(900)
def test_npu_tensors():
    """The stand-in device cannot be removed again, so it gets a process of its own."""
    run_on_npu("-m", "not slow", "on_npu.py", "on_torch_npu.py")


@pytest.mark.slow
@pytest.mark.parametrize(("compatible", "marks"), [("0", "slow"), ("1", "slow or not slow")])
def test_torch_npus_graphs_in_both_of_its_modes(compatible, marks):
    run_on_npu("-m", marks, "on_torch_npu.py", TORCH_NPU_USE_COMPATIBLE_IMPL=compatible)


@pytest.mark.slow
@pytest.mark.time_limit(900)
def test_the_launches_in_a_decoders_layer():
    run_on_npu("layers_on_npu.py", PYPTO_TARGET="cpu")


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    block = Block(width=32, heads=2).requires_grad_(False)
    program = torch.export.export(
        block, (randn(2, 9, 32),), dynamic_shapes=[{1: torch.export.Dim("tokens")}]
    )
    torch.export.save(pypto_ops.fuse(program), tmp_path / "block.pt2")
    x = randn(2, 21, 32)
    torch.save(x, tmp_path / "x.pt")
    script = """
        import sys
        from pathlib import Path

        import torch
        from inductor.harness import profiled

        import pypto_ops

        folder = Path(sys.argv[1])
        module = torch.export.load(folder / "block.pt2").module()
        result, calls = profiled(module, torch.load(folder / "x.pt"))
        torch.save((result, dict(calls)), folder / "result.pt")
    """
    run_script(tmp_path, script, tmp_path)
    ours, calls = torch.load(tmp_path / "result.pt")
    assert (calls["pypto::fused"], calls["pypto::_attention_forward"]) == (4, 1)
    assert_no_aten_products(calls)
    assert_same_results(ours, lambda x: block.to(x.dtype)(x), x)


def test_fusing_leaves_the_original_program_alone():
    class Scores(torch.nn.Module):
        def forward(self, q, k, v):
            weights = (q @ k.mT / 4).float().softmax(-1).to(q.dtype)
            return weights @ v, (q + k).exp()

    args = tuple(randn(3, 2, 2, 9, 16, dtype=torch.bfloat16))
    program = torch.export.export(Scores(), args)
    text = str(program)
    ours, calls = profiled(pypto_ops.fuse(program).module(), *args)
    assert_same_results(ours, Scores(), *args)
    assert (calls["pypto::fused"], calls["pypto::_attention_forward"]) == (1, 1)
    assert str(program) == text


def test_a_module_is_not_a_program():
    with pytest.raises(TypeError, match="fuse takes what"):
        pypto_ops.fuse(torch.nn.ReLU())


def test_a_tensor_with_no_axes_is_not_given_to_rms_norm(op_by_op):
    explain_and_check(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.5), torch.tensor(3.0))
