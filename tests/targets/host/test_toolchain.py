import os
import shutil
import subprocess
import sys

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


@pytest.mark.slow
def test_a_cache_path_with_spaces_quotes_and_accents(tmp_path, monkeypatch):
    @pl.jit()
    def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
        with pl.section_vector():
            out[0] = 3

    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / 'l\'été "缓存" [1], $HOME'))
    kernel(out := poisoned(1))
    assert out.item() == 3


def test_an_edit_to_any_file_of_the_engine_rebuilds_parts_and_kernels(tmp_path, monkeypatch):
    root = shutil.copytree(CSRC / "host", tmp_path / "host")
    monkeypatch.setattr(toolchain, "CSRC", tmp_path)
    monkeypatch.setattr(toolchain, "_sources", toolchain._sources.__wrapped__)
    monkeypatch.setattr(toolchain.ctypes, "CDLL", str)
    keys = []

    def find_library(name, key, build):
        keys.append(key)
        return tmp_path / key

    monkeypatch.setattr(toolchain, "cached_library", find_library)

    def current_keys():
        keys.clear()
        toolchain.build_kernel("any", "", [parts.engine(), parts.for_dtype("gemm", pl.DT_FP32)], 1)
        assert len(keys) == 3
        return set(keys)

    before = current_keys()
    assert current_keys() == before
    files = [path for path in root.rglob("*") if path.is_file()]
    assert any(len(file.relative_to(root).parts) > 2 for file in files)
    for file in files:
        file.write_bytes(file.read_bytes() + b"\n")
        after = current_keys()
        assert not after & before, file
        before = after


def test_each_cpp_file_is_built_once():
    lines = "".join([*parts.engine().units, *parts.extras().units]).splitlines()
    files = (CSRC / "host").rglob("*.cpp")
    assert sorted(lines) == sorted(f'#include "{file.relative_to(CSRC)}"' for file in files)


@pytest.mark.slow
@pytest.mark.parametrize("name", toolchain.available_instruction_sets())
def test_the_engine_builds_without_warnings(name, tmp_path):
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", *toolchain.feature_flags(name)]
    dtypes = pl.DT_FP32, pl.DT_BF16, pl.DT_FP16, pl.DT_INT8
    for_dtypes = [
        *(parts.for_dtype("gemm", dtype) for dtype in (*dtypes, pl.DT_FP8E5M2)),
        *(parts.for_dtype("elementwise", dtype) for dtype in (*dtypes, pl.DT_UINT64)),
    ]
    for part in (parts.engine(), parts.extras(), *for_dtypes):
        for index, unit in enumerate(part.units):
            (tmp_path / f"{part.name}-{index}.cpp").write_text(unit)
    files = sorted(tmp_path.iterdir())
    command = [*toolchain.host_compiler().command, *flags, "-I", CSRC, "-c", *files]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_each_file_includes_what_it_needs():
    files = sorted((CSRC / "host").rglob("*.cpp"))
    flags = ["-std=c++17", "-fsyntax-only", *toolchain.feature_flags("amx"), "-I", CSRC]
    toolchain.host_compiler().run([*flags, *files], timeout=1200)
