import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from targets.ascend.headers import HeaderCheck, clang

import pypto_ops
from pypto_ops.targets.ascend.toolchain import pto_include

FAKE_BISHENG = shlex.join([sys.executable, str(Path(__file__).with_name("fake_bisheng.py"))])


def require_compiler(command, macro, version, hint):
    probe = f"#if !({macro} >= {version})\n#error\n#endif\n"
    try:
        subprocess.run(
            [*command, "-E", "-xc++", "-"], input=probe.encode(), capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(hint)


@pytest.fixture(scope="session")
def pto_headers():
    try:
        return pto_include()
    except pypto_ops.ToolchainError:
        pytest.skip("needs PTO-ISA's headers: set PYPTO_PTO_INCLUDE, or source CANN's set_env.sh")


@pytest.fixture(scope="session")
def a5(pto_headers):
    require_compiler(
        clang(), "__clang_major__", 19, "needs clang 19 or later: set PYPTO_TEST_CLANG"
    )
    return HeaderCheck(pto_headers)


@pytest.fixture
def fake_cann(tmp_path, monkeypatch):
    """A CANN install that has an empty PTO-ISA and the fake bisheng."""
    home = tmp_path / "cann"
    (home / "include/pto").mkdir(parents=True)
    (home / "include/pto/pto-inst.hpp").touch()
    for name in ("ASCEND_TOOLKIT_HOME", "PYPTO_PTO_INCLUDE", "PYPTO_BISHENG_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    monkeypatch.setenv("PYPTO_BISHENG", FAKE_BISHENG)
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FAKE_COMMANDS", str(tmp_path / "commands"))
    monkeypatch.setenv("FAKE_LAUNCHES", str(tmp_path / "launches"))
    return home
