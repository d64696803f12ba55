import importlib
import re
import sys

import pytest
import torch

import pypto_ops
from pypto_ops.cli import main
from pypto_ops.kernels.common import cube
from pypto_ops.registry.samples import Operand, Sample
from pypto_ops.runtime.emit import captured_variants

SCRIPT = """
import sys, torch, pypto_ops
print("the script's own output")
x = torch.ones(3, int(sys.argv[1]))
assert torch.ops.pypto.add(x, x).sum() == 6 * x.size(1)
"""
COMPILED_SCRIPT = """
import torch
x = torch.ones(37, 37)
torch.compile(lambda x: x @ x + x, backend="pypto")(x)
"""


@pytest.fixture(autouse=True)
def restore_the_process(monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("pypto_ops.standin.install", lambda: None)  # it cannot be undone


@pytest.mark.parametrize(
    "target, text",
    [("ascend", "TMATMUL_ACC("), ("cpu", "matmul_acc(core"), ("ir", "kernel matmul\n")],
)
def test_the_first_variant_is_printed(capsys, target, text):
    assert main(["emit", "--target", target, "matmul"]) == 0
    printed = capsys.readouterr()
    assert text in printed.out
    assert "the first of" in printed.err


def test_variants_are_chosen_by_key_and_dtype(tmp_path, capsys):
    where = ["--kernel", "matmul", "--where", "TransA=1", "--where", "a=fp16"]
    assert main(["emit", *where, "--list", "matmul"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert len(listed) >= 2 and all("TransA=1" in line and "a=fp16" in line for line in listed)
    assert main(["emit", *where, "-o", str(tmp_path), "matmul"]) == 0
    sources = [path.read_text() for path in tmp_path.glob("matmul_*.cpp")]
    assert {source.partition("\n")[0] for source in sources} == {f"// {line}" for line in listed}
    assert all("TileType::Left, half" in source for source in sources)


def test_a_script_runs_and_its_kernels_are_written(tmp_path, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert main(["emit", str(tmp_path / "script.py"), "1237"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("#include") and "void add_kernel(" in printed.out
    assert "the script's own output" in printed.err


def exported(directory, module):
    sys.path.insert(0, str(directory.parent))
    return importlib.import_module(f"{directory.name}.{module}")


@pytest.mark.parametrize("op", ["linear", pytest.param("attention", marks=pytest.mark.slow)])
def test_the_copy_for_huaweis_compiler_widens_rows_and_keeps_its_results(op, monkeypatch):
    shapes = {"linear": [(5, 40), (13, 40), (13,)], "attention": [(1, 1, 3, 20)] * 3}[op]
    sample = Sample(op, tuple(Operand(shape, torch.float16) for shape in shapes), 3)
    with pypto_ops.target("sim"):
        expected = sample.run()
        monkeypatch.setattr(cube, "FOR_HUAWEIS_COMPILER", True)
        with captured_variants() as variants:
            assert all(map(torch.equal, sample.run(), expected))
    widened = [x for x in variants if re.search(r"\+ 8\) - 1\) // 8\) \* 8", x.write("ir"))]
    assert op in {x.name for x in widened}


@pytest.mark.slow
def test_a_generated_kernel_is_written_as_plain_pypto_pro(tmp_path):
    (tmp_path / "script.py").write_text(COMPILED_SCRIPT)
    directory = tmp_path / "generated_copy"
    assert (
        main(["emit", "--target", "pypto", "-o", str(directory), str(tmp_path / "script.py")]) == 0
    )
    (file,) = directory.glob("generated_*.py")
    assert "pypto_ops" not in file.read_text()
    assert exported(directory, file.stem).my_tiles.__module__ == "generated_copy.gemm"


def test_a_file_with_other_content_is_never_replaced(tmp_path, capsys):
    (tmp_path / "gemm.py").write_text("mine")
    assert main(["emit", "--target", "pypto", "-o", str(tmp_path), "matmul"]) == 1
    assert "gemm.py exists already" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["conv"], "neither a script, library, nor one of add"),
        (["--target", "tpu", "add"], "there is no target 'tpu'"),
        (["--where", "TransA=7", "matmul"], "--list names them"),
        (["--target", "pypto", "add"], "give a directory with -o"),
        (["add", "--list"], "options go before add"),
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, message):
    assert main(["emit", *arguments]) == 1
    assert message in capsys.readouterr().err
