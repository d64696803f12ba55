import os
import subprocess
import sys

import pytest
import torch
from targets.ascend.conftest import fake_cann  # noqa: F401

from pypto_ops.cli import main
from pypto_ops.cli.prebuild.samples import OPS

pytestmark = pytest.mark.usefixtures("fake_cann")

DEPLOYED = """
import torch, pypto_ops.standin
pypto_ops.standin.install()
a = torch.zeros(3000, 700, dtype=torch.bfloat16, device="npu")
torch.ops.pypto.matmul(a, a.T)
torch.ops.pypto.add(a, a)
"""


def test_every_public_op_has_samples():
    names = (
        name.removeprefix("pypto::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("pypto::")
    )
    assert {name for name in names if not name.startswith("_")} - {"fused"} == set(OPS)


@pytest.mark.slow
def test_a_prebuilt_op_runs_with_no_compiler(monkeypatch, capsys):
    assert main(["prebuild", "--ops", "matmul"]) == 0
    assert "kernel variants are ready" in capsys.readouterr().out
    monkeypatch.delenv("PYPTO_BISHENG")
    monkeypatch.delenv("ASCEND_HOME_PATH")
    monkeypatch.setenv("PYPTO_TARGET", "ascend")
    result = subprocess.run([sys.executable, "-c", DEPLOYED], capture_output=True, text=True)
    with open(os.environ["FAKE_LAUNCHES"]) as launches:
        assert len(launches.readlines()) == 1
    assert "add is not in the kernel cache" in result.stderr


def test_a_missing_or_failing_compiler_stops_it(monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_BISHENG_FLAGS", "--fail")
    assert main(["prebuild", "--ops", "matmul", "--jobs", "1"]) == 1
    assert "told to fail" in capsys.readouterr().err
    monkeypatch.setenv("PYPTO_BISHENG", "no-such-bisheng")
    assert main(["prebuild"]) == 1
    assert "set_env.sh" in capsys.readouterr().err
