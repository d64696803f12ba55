import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pypto_ops.cli import main
from pypto_ops.cli.selftest.compare import mismatch
from pypto_ops.registry.samples import Sample


def on_the_stand_in(*args):
    # New memory is poisoned, so an output that no kernel wrote cannot be right by chance.
    environment = os.environ | {"MALLOC_PERTURB_": "1"}
    command = [sys.executable, Path(__file__).with_name("on_the_stand_in.py"), *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_without_an_npu_it_says_so(capsys):
    assert main(["selftest"]) == 1
    printed = capsys.readouterr()
    assert "no NPU was found" in printed.err and printed.out == ""


def test_a_mismatch_names_the_first_wrong_element():
    expected = torch.ones(3, 5)
    actual = expected + 1e-7
    assert mismatch(Sample("add", (), 0), [actual], [expected]) == ""
    actual[1, 2], actual[2, 4] = torch.nan, 9
    problem = mismatch(Sample("add", (), 0), [expected, actual], [expected, expected])
    assert re.match(r"result 1 .* 2 of 15 .* at \[1, 2\], is nan and not 1$", problem)


@pytest.mark.slow
@pytest.mark.usefixtures("fake_cann")
def test_kernels_that_compute_nothing_fail_and_the_report_says_how(tmp_path):
    report = tmp_path / "report"
    report.write_text("an earlier run\n")
    result = on_the_stand_in("selftest", "--ops", "matmul", "--report", report)
    assert result.returncode == 1
    assert result.stdout.count("FAILED, result 0 is off") == 2
    parts = ("an earlier run", torch.__version__, "fake bisheng", "PYPTO_BISHENG=", "The first, at")
    for part in (*parts, "--cce-aicore-arch=dav-c310-cube", "0 of 2 calls match"):
        assert part in report.read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("fake_cann")
@pytest.mark.parametrize(
    "number, problem",
    [(signal.SIGSEGV, "the process ended with SIGSEGV"), (signal.SIGSTOP, "no answer within")],
)
def test_it_carries_on_past_a_crash_or_a_hang(tmp_path, monkeypatch, number, problem):
    args = ("selftest", "--ops", "add", "softmax", "--report", tmp_path / "report")
    on_the_stand_in(*args)  # so that the time limit need not allow for builds
    monkeypatch.setenv("FAKE_SIGNAL", str(number.value))
    result = on_the_stand_in(*args, "--timeout", 30)
    assert result.returncode == 1
    assert result.stdout.count(f"FAILED, {problem}") == result.stdout.count("not run") == 2


@pytest.mark.slow
def test_kernels_that_compute_rightly_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_GOOD_BOARD", "1")
    result = on_the_stand_in("selftest", "--ops", "matmul", "--report", tmp_path / "report")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 of 2 calls match sim" in result.stdout


def test_an_overflow_matches_only_the_same_overflow():
    sample, expected = Sample("add", (), 0), torch.tensor([1.0, torch.inf])
    assert not mismatch(sample, [expected.clone()], [expected])
    for wrong in ([1.0, -torch.inf], [1.0, 2.0], [2.0, torch.inf]):
        assert mismatch(sample, [torch.tensor(wrong)], [expected])
