import subprocess

import pytest
from targets.ascend.headers import HeaderCheck, clang

import pypto_ops
from pypto_ops.targets.ascend.toolchain import pto_include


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
