import subprocess
import sys
from pathlib import Path

import pytest
from op_checks import small_layer

from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import layer_samples

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"

# Runs the script's logic on the cpu target, with the references in place of torch_npu's ops.
# Each op's own test checks how its record calls those.
DRY_RUN = """
import dataclasses, torch, pypto_ops.standin
from pypto_ops.registry.op import OPS
pypto_ops.standin.install()
import npu

for name, op in OPS.items():
    if op.npu_peers:
        peers = lambda torch_npu, *args, op=op: {"imitation": lambda: op.eager(*args)}
        OPS[name] = dataclasses.replace(op, npu_peers=peers)
npu.require_ascend_950 = lambda: None
with torch.no_grad(), pypto_ops.target("cpu"):
    npu.main()
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)


def test_without_an_npu_it_gives_no_figure(tmp_path):
    result = python("npu.py", "--plot", tmp_path / "plot.svg")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Nothing was measured: no NPU was found" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_every_case_is_checked_tabled_and_plotted(tmp_path):
    sizes = ["--tokens", 40, "--heads", 1, "--rounds", 1]
    result = python("-c", DRY_RUN, *sizes, "--plot", tmp_path / "plot.svg")
    assert result.returncode == 0, result.stderr
    names = [row.split(" | ")[0][2:] for row in result.stdout.splitlines()[4:]]
    calls = [name for op in public_ops() for name in layer_samples(op, small_layer())]
    assert names == [*calls, "compiled feed-forward block"]
    assert all(float(row.split(" | ")[2]) > 1 for row in result.stdout.splitlines()[4:-1])
    assert "| imitation |" in result.stdout and "| eager |" in result.stdout
    assert all(name in (tmp_path / "plot.svg").read_text() for name in names)
