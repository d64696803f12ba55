import sys
from types import SimpleNamespace

import pytest
from cli.test_selftest import on_the_stand_in

from pypto_ops.cli import doctor, main
from pypto_ops.runtime import selection


def test_it_covers_every_target():
    assert doctor._CHECKS.keys() == selection._TARGETS.keys()


def test_without_cann_the_host_targets_are_ready_and_each_gap_has_a_fix(monkeypatch, capsys):
    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "PYPTO_PTO_INCLUDE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYPTO_BISHENG", "no-such-bisheng")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert {"cpu: ready", "sim: ready", "ascend: not ready"} < set(report.splitlines())
    for fix in ("pip install 'torch_npu==2.", "npu-smi info", "set_env.sh", "set PYPTO_BISHENG"):
        assert fix in report
    assert main(["doctor", "ascend"]) == 1


@pytest.mark.usefixtures("fake_cann", "fake_npu")
def test_with_everything_in_place_ascend_is_ready(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__version__="2.13.0"))
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "ascend: ready" in report and "NPU: Ascend950DT_9581, 32 cube and 64 vector" in report


@pytest.mark.slow
@pytest.mark.usefixtures("fake_cann")
@pytest.mark.parametrize(
    "variable, value, step, reason",
    [
        ("PYPTO_BISHENG_FLAGS", "--fail", "compile it", "told to fail"),
        ("FAKE_REFUSAL", "7", "launch it", "told to refuse"),
        ("FAKE_SIGNAL", "11", "launch it", "SIGSEGV"),
        ("FAKE_NOTHING", "", "get the right result", "elements are wrong"),
    ],
)
def test_the_first_step_that_fails_is_named(monkeypatch, variable, value, step, reason):
    monkeypatch.setenv(variable, value)
    result = on_the_stand_in("doctor", "ascend")
    assert result.returncode == 1 and result.stdout.count("  failed   ") == 1
    assert f"a vector kernel: could not {step}" in result.stdout and reason in result.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("fake_cann")
def test_a_kernel_of_each_kind_runs(monkeypatch):
    monkeypatch.setenv("FAKE_GOOD_BOARD", "1")
    result = on_the_stand_in("doctor", "ascend")
    assert result.returncode == 0 and result.stdout.count("launched and right") == 3, result.stdout


def test_each_gap_of_the_triton_target_has_a_fix(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor", "triton"]) == 1
    report = capsys.readouterr().out
    for fix in ("pip install 'pypto-ops[triton]'", "nvidia-smi", "set CC"):
        assert fix in report


@pytest.mark.parametrize(
    "variable, value, fix",
    [
        ("CXX", "no-such-compiler", "install g++"),
        ("PYPTO_CACHE_DIR", __file__, "Set PYPTO_CACHE_DIR"),
    ],
)
def test_a_broken_host_setting_is_named(monkeypatch, capsys, variable, value, fix):
    monkeypatch.setenv(variable, value)
    assert main(["doctor", "cpu"]) == 1
    assert fix in capsys.readouterr().out
