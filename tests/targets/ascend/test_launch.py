import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.time_limit(900)
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_launches_on_the_stand_in_device(marks):
    """The stand-in cannot be removed from a process, so the cases have one of their own."""
    cases = Path(__file__).with_name("launch_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, cases]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
