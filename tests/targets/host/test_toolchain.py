import os
import subprocess
import sys
import threading

import pytest
import torch
from support import load_module, poisoned

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.targets.compiler import CSRC
from pypto_ops.targets.host import parts, toolchain


def make_kernel(value, **options):
    @pl.jit(**options)
    def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
        with pl.section_vector():
            out[0] = value

    return kernel


def result_of(kernel):
    out = poisoned(1)
    kernel(out)
    return out.item()


def test_a_warm_cache_runs_no_compiler_and_an_edit_is_a_miss(monkeypatch):
    assert result_of(make_kernel(1.5)) == 1.5
    monkeypatch.setattr(subprocess, "Popen", None)
    assert result_of(make_kernel(1.5)) == 1.5
    with pytest.raises(TypeError, match="NoneType"):
        result_of(make_kernel(int.from_bytes(os.urandom(7), "little")))


LATE_BUILD = """\
import threading
from pypto_ops.targets.host import parts, toolchain

def build():
    threading.main_thread().join()
    part = parts.Part("small", ("int one = 1;", "int two = 2;"))
    library = toolchain.build_kernel("late", "int three = 3;", [part], 60)
    print(hasattr(library, "two"))

threading.Thread(target=build).start()
"""


def test_parts_build_after_the_main_thread_has_returned(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", LATE_BUILD], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr


def test_a_kernel_that_does_nothing(host_target):
    @pl.jit()
    def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
        pass

    kernel(out := torch.ones(1))
    assert out.item() == 1


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-c++ -O1")
    with pytest.raises(pypto_ops.ToolchainError, match=r"'no-such-c\+\+' was not found.*CXX"):
        result_of(make_kernel(1))


def test_a_failing_compiler_is_quoted(monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo broken; exit 1'")
    with pytest.raises(pypto_ops.ToolchainError, match=r"the compiler failed.*\nbroken") as caught:
        result_of(make_kernel(1))
    assert "PYPTO_CPU_ISA" in str(caught.value)


def test_compile_timeout():
    with pytest.raises(pypto_ops.ToolchainError, match=r"compile_timeout of 0\.001"):
        result_of(make_kernel(-12345, compile_timeout=0.001))


def test_an_instruction_set_that_the_cpu_lacks(monkeypatch):
    monkeypatch.setenv("PYPTO_CPU_ISA", "vax")
    with pytest.raises(pypto_ops.ToolchainError, match=r"'vax', but this CPU has .*portable"):
        result_of(make_kernel(1))


def test_names_and_text_stay_out_of_the_cpp(tmp_path):
    source = """\
import pypto_ops.language as 语言

class Holder:
\t@语言.jit(name='../"; #error')
\tdef kernel(new: 语言.Tensor[[1], 语言.DT_FP32]):
\t\twith 语言.section_vector():  # 注释 */ \\
\t\t\tcore, site, 和, __LINE__, M_PI = [语言.get_block_num()] * 5
\t\t\tnew[0] = core + site + 和 + __LINE__ + M_PI
"""
    module = load_module(tmp_path / "odd.py", source.replace("\n", "\r\n"))
    assert result_of(module.Holder.kernel) == 5


def test_a_launch_releases_the_gil():
    @pl.jit()
    def wait_for_python(flags: pl.Tensor[[2], pl.DT_INT32]):
        with pl.section_vector():
            flags[0] = 1
            for _ in pl.range(2_000_000_000):
                if flags[1]:
                    flags[0] = 2
                    break

    flags = torch.zeros(2, dtype=torch.int32)

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    with pypto_ops.target("cpu"):
        wait_for_python(flags)
    assert flags[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", toolchain.available_instruction_sets())
def test_the_engine_builds_without_warnings(name, tmp_path):
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", *toolchain.feature_flags(name)]
    dtypes = pl.DT_FP32, pl.DT_BF16, pl.DT_FP16, pl.DT_INT8
    for_dtypes = [
        *(parts.for_dtype("products", dtype) for dtype in (*dtypes, pl.DT_FP8E5M2)),
        *(parts.for_dtype("elementwise", dtype) for dtype in (*dtypes, pl.DT_UINT64)),
    ]
    for part in for_dtypes:
        (tmp_path / f"{part.name}.cpp").write_text("".join(part.units))
    files = sorted([*(CSRC / "host").glob("*.cpp"), *tmp_path.iterdir()])
    command = [*toolchain.host_compiler().command, *flags, "-I", CSRC, "-c", *files]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_any_of_the_engines_files_can_share_a_unit(tmp_path):
    unit = tmp_path / "all.cpp"
    unit.write_text("".join(f'#include "{file}"\n' for file in sorted(CSRC.glob("host/*.cpp"))))
    command = [*toolchain.host_compiler().command, "-std=c++17", "-fsyntax-only", "-I", CSRC, unit]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
