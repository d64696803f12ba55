"""The build, through a fake bisheng."""

import json
import os
import re
import shutil

import pytest
import torch
from catalog import examples

import pypto_ops.language as pl
from pypto_ops import ToolchainError
from pypto_ops.targets import cache
from pypto_ops.targets.ascend.toolchain import build_kernel
from pypto_ops.targets.compiler import CSRC

pytestmark = pytest.mark.usefixtures("fake_cann")


def translated(kernel, *shapes, dtype=torch.float32):
    return kernel[None, 1].translate(*(torch.empty(shape, dtype=dtype) for shape in shapes))


VECTOR = translated(examples.shared_ids, (4, 64), (4, 64))
CUBE = translated(examples.on_the_cube, (32, 9), (48, 80), (1, 64), (9, 64), dtype=torch.float16)
MIXED = examples.there_and_back[None, 1].translate(None, None, None)


def commands():
    with open(os.environ["FAKE_COMMANDS"]) as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(
    "kernel, flags",
    [
        (VECTOR, ["--cce-aicore-arch=dav-c310-vec", "-xcce"]),
        (CUBE, ["--cce-aicore-arch=dav-c310-cube", "-xcce"]),
        (MIXED, ["--cce-aicore-arch=dav-c310", "--cce-fatobj-link"]),
    ],
    ids=["vector", "cube", "mixed"],
)
def test_the_command_line(fake_cann, kernel, flags):
    build_kernel(kernel, 60)
    (command,) = commands()
    assert command[:2] == flags
    includes = {f"-I{fake_cann}/include", f"-I{fake_cann}/pkg_inc/runtime", f"-I{CSRC}"}
    assert {"-shared", "-DREGISTER_BASE", "--cce-auto-sync=off", *includes} < set(command)
    assert command[-7].endswith("kernel.cpp")
    assert command[-6:-1] == [f"-L{fake_cann}/lib64", "-lruntime", "-lprofapi", "-lascendcl", "-o"]


def test_a_build_is_reused_until_the_flags_or_the_headers_change(fake_cann, monkeypatch):
    assert build_kernel(VECTOR, 60) == build_kernel(VECTOR, 60)
    monkeypatch.setenv("PYPTO_BISHENG_FLAGS", "-O1 '-DA=b c'")
    build_kernel(VECTOR, 60)
    os.utime(fake_cann / "include/pto/pto-inst.hpp", (0, 0))
    build_kernel(VECTOR, 60)
    first, second, _ = commands()
    assert {"-O3", "-mllvm"} < set(first) - set(second)
    assert set(second) >= {"-O1", "-DA=b c", "-xcce"}


def test_an_older_compiler_is_not_asked_to_fuse_tiles(monkeypatch):
    monkeypatch.setenv("FAKE_UNKNOWN", "tile-fusion")
    build_kernel(VECTOR, 60)
    first, second = (" ".join(command[:-6]) for command in commands())
    fusion = r" (-mllvm -tile-fusion\S*|--enable-pto-tile-fusion)"
    assert re.subn(fusion, "", first) == (second, 3)


@pytest.mark.parametrize(
    "kernel, cores", [(VECTOR, "__vector__"), (CUBE, "__cube__"), (MIXED, "__mix__(1, 2)")]
)
def test_a_later_compiler_gets_the_asc_dialect(monkeypatch, kernel, cores):
    monkeypatch.setenv("FAKE_UNKNOWN", "--cce-aicore-arch")
    monkeypatch.setenv("FAKE_ENTRY", cores)
    build_kernel(kernel, 60)
    assert commands()[1][:2] == ["--npu-arch=dav-3510", "-xasc"]
    assert "-xcce" not in commands()[1]


def test_a_kernel_that_moves_keeps_its_entry():
    @pl.jit(name="same")
    def here():
        with pl.section_vector():
            pl.system.bar_all()

    @pl.jit(name="same")
    def there():
        with pl.section_vector():
            pl.system.bar_all()  # with another comment

    assert build_kernel(translated(here), 60) == build_kernel(translated(there), 60)


def test_a_copy_of_the_cache_serves_a_machine_with_no_compiler(tmp_path, monkeypatch):
    built = build_kernel(VECTOR, 60)
    shutil.copytree(built.parent, tmp_path / "shipped")
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "shipped"))
    monkeypatch.setenv("PYPTO_BISHENG", "no-such-bisheng")
    assert build_kernel(VECTOR, 60) == tmp_path / "shipped" / built.name
    with pytest.raises(
        ToolchainError, match=r"on_the_cube is not in the kernel cache.*set_env\.sh"
    ):
        build_kernel(CUBE, 60)


def test_a_failure_shows_the_compilers_words_and_caches_nothing(monkeypatch):
    monkeypatch.setenv("PYPTO_BISHENG_FLAGS", "--fail")
    with pytest.raises(ToolchainError, match=r"(?s)dav-c310-vec.*error: told to fail"):
        build_kernel(VECTOR, 60)
    assert list(cache.cache_directory().iterdir()) == []


def test_a_missing_cann_or_pto_isa_names_the_fix(fake_cann, monkeypatch):
    shutil.rmtree(fake_cann / "include")
    with pytest.raises(ToolchainError, match=r"has no pto/pto-inst\.hpp.*PYPTO_PTO_INCLUDE"):
        build_kernel(VECTOR, 60)
    monkeypatch.delenv("ASCEND_HOME_PATH")
    with pytest.raises(ToolchainError, match=r"ASCEND_HOME_PATH is not set.*set_env\.sh"):
        build_kernel(VECTOR, 60)
