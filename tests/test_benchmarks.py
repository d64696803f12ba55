"""The benchmarks of the `cpu` target. Nothing here looks at a time."""

import pytest
from targets.ascend.test_benchmark import python

pytestmark = pytest.mark.slow

MIXED_DTYPES = """
import report
report._NATIVE_FLAGS["fp16"] = {"a flag that no CPU has"}
table = report.Report()
table.begin("mixed", ["peer"])
table.add("native", {"pypto": 1, "peer": 2}, "fp32")
table.add("slow peer", {"pypto": 1, "peer": 50}, "fp16")
table.end()
"""


def test_an_emulated_dtype_is_shown_but_is_in_no_mean():
    output = python("-c", MIXED_DTYPES).stdout
    assert "slow peer (emulated" in output and "geometric mean 2.00x" in output


def test_an_encoder_is_checked_and_timed_under_both_runtimes():
    result = python("encoders.py", "--models", "minilm", "--shapes", "2x9", "--seconds", 0.01)
    assert result.returncode == 0, result.stderr
    assert "| ONNX Runtime | OpenVINO |" in result.stdout and "| minilm, 2 x 9 |" in result.stdout
