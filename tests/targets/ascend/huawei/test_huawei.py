import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.time_limit(7200)
@pytest.mark.usefixtures("a5")
def test_huaweis_own_package_builds_and_launches_our_kernels():
    """The cases have a process of their own, as the other tests take our alias for `pypto_pro`."""
    if not (folder := os.environ.get("PYPTO_TEST_HUAWEI")):
        pytest.skip("set PYPTO_TEST_HUAWEI to the folder that holds Huawei's pypto and pypto_pro")
    path = os.pathsep.join([str(Path(folder).resolve()), *sys.path])
    cases = Path(__file__).with_name("cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--show-capture=no"]
    environment = os.environ | {"PYTHONPATH": path}
    result = subprocess.run([*command, cases], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
