"""The stand-in cannot be removed, so each test here installs it in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

INSTALLED = Path(__file__).parent / "installed"


def python(*args):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.time_limit(900)
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_checks_that_need_it_installed(marks):
    pytest_args = ["-q", "-m", marks, "-o", "python_files=check_*.py", INSTALLED]
    output = python("-m", "pypto_ops", "run", "-m", "pytest", *pytest_args)
    assert re.search(r"\d+ passed", output) and "skipped" not in output


def test_it_is_absent_until_installed_and_may_come_after_a_backward_pass():
    program = """
import sys, torch, pypto_ops.cli.run, pypto_ops.standin
print(hasattr(torch, "npu"), "torch_npu" in sys.modules, torch.accelerator.is_available())
torch.ones(1, requires_grad=True).sum().backward()
pypto_ops.standin.install()
pypto_ops.standin.install()
x = torch.ones(2, device="npu", requires_grad=True)
(3 * x).sum().backward()
print(x.grad)
"""
    assert python("-c", program) == "False False False\ntensor([3., 3.], device='npu:0')\n"


def test_it_is_refused_when_torch_npu_holds_the_slot():
    program = """
import sys, torch, pypto_ops.standin
torch.utils.rename_privateuse1_backend("npu")
try:
    pypto_ops.standin.install()
except pypto_ops.PyptoError as error:
    print(error, "torch_npu" in sys.modules)
"""
    assert re.search(
        "'npu' holds it.*TORCH_DEVICE_BACKEND_AUTOLOAD=0.* False", python("-c", program)
    )


def test_emit_takes_a_script_written_for_a_board(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import torch, torch_npu, pypto_ops
torch.npu.set_device(0)
x = torch.ones(3, 5).npu()
assert torch.ops.pypto.add(x, x).sum() == 30
""")
    assert "TADD(" in python("-m", "pypto_ops", "emit", script)
