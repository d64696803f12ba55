import os
import subprocess
import sys

import pytest

from pypto_ops.cli import main

SCRIPT = """
import os, sys
import pypto_pro.language as pl
import torch
from sibling import SIZE

@pl.jit(auto_mutex=True)
def double(x: pl.Tensor[[8, SIZE], pl.DT_FP32], out: pl.Tensor[[8, SIZE], pl.DT_FP32]):
    kind = pl.TileType(shape=[8, SIZE], dtype=pl.DT_FP32)
    tiles = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0])
    with pl.section_vector():
        tile = tiles.current()
        pl.load(tile, x, [0, 0])
        pl.add(tile, tile, tile)
        pl.store(out, tile, [0, 0])

if __name__ == "__main__":
    torch.npu.set_device("npu:0")
    x = torch.ones(8, SIZE, device="npu:0")
    y = torch.empty_like(x)
    double(x, y)
    double[torch.npu.Stream(), 1](y, x)
    torch.npu.synchronize()
    print(x.unique().item(), sys.argv[1:], os.environ["PYPTO_TARGET"], os.getenv("PYPTO_FINDINGS"))
    sys.exit(3)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").write_text("SIZE = 64")
    return tmp_path


def run(*args, cwd=None):
    unset = ("PYPTO_TARGET", "PYPTO_FINDINGS")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-m", "pypto_ops", "run", *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def test_a_script_gets_its_arguments_and_keeps_its_exit_status(folder):
    result = run(folder / "script.py", "--target", "x", "--", "-h")
    assert result.stdout == "4.0 ['--target', 'x', '--', '-h'] sim None\n", result.stderr
    assert result.stderr.endswith("pypto-ops: 2 launches, 0 findings, exit status 3\n")
    assert result.returncode == 3


def test_a_module_runs_with_the_chosen_settings(folder):
    result = run("--target", "cpu", "--findings", "warn", "-m", "script", "-m", "x", cwd=folder)
    assert result.stdout == "4.0 ['-m', 'x'] cpu warn\n", result.stderr


def test_findings_are_counted_and_a_profile_is_written(folder):
    racy = SCRIPT.replace("auto_mutex=True", "auto_mutex=False")
    (folder / "script.py").write_text(racy)
    result = run("--findings", "warn", "--profile", "times.svg", "script.py", cwd=folder)
    assert "race in double" in result.stderr
    assert "Launches: 2" in result.stderr
    assert result.stderr.endswith("pypto-ops: 2 launches, 4 findings, exit status 3\n")
    assert "double: " in (folder / "times.svg").read_text()


def test_an_exception_is_shown_from_the_scripts_own_frame(tmp_path):
    script = tmp_path / "fails.py"
    script.write_text("from pypto_ops.runtime.tally import tally\ntally.findings += 1\n1 / 0\n")
    result = run(script)
    lines = result.stderr.splitlines()
    assert [line for line in lines if "File" in line] == [f'  File "{script}", line 3, in <module>']
    assert lines[-1] == "pypto-ops: 0 launches, 1 finding, exit status 1"
    assert result.returncode == 1


def test_mistakes_in_the_command_are_refused_before_anything_runs(folder, capsys):
    assert main(["run", str(folder / "absent.py")]) == 1
    assert "there is no script" in capsys.readouterr().err
    assert main(["run", "--target", "gpu", str(folder / "script.py")]) == 1
    assert "there is no target 'gpu'" in capsys.readouterr().err
