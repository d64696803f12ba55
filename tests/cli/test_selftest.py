import os
import subprocess
import sys

import pytest
from targets.ascend.conftest import fake_cann, pto_headers, simulator  # noqa: F401

from pypto_ops.cli import main

# The command refuses the stand-in, so its check for a chip is taken out.
ON_THE_STAND_IN = """
import sys, pypto_ops.standin
from pypto_ops.cli import main, selftest
pypto_ops.standin.install()
selftest.device.require_ascend_950 = lambda: None
selftest._CALLS_PER_OP = 2
sys.exit(main(["selftest", "--ops", "matmul"]))
"""


def on_the_stand_in():
    # New memory is poisoned, so an output that no kernel wrote cannot be right by chance.
    environment = os.environ | {"MALLOC_PERTURB_": "1"}
    command = [sys.executable, "-c", ON_THE_STAND_IN]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_without_an_npu_it_says_so(capsys):
    assert main(["selftest"]) == 1
    printed = capsys.readouterr()
    assert "no NPU was found" in printed.err and printed.out == ""


@pytest.mark.slow
@pytest.mark.usefixtures("fake_cann")
def test_kernels_that_compute_nothing_fail():
    result = on_the_stand_in()
    assert result.returncode == 1
    assert result.stdout.count("FAILED, result 0 is off") == 2


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_kernels_in_the_pto_isa_simulator_pass():
    result = on_the_stand_in()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 of 2 calls match sim" in result.stdout
