import pytest
import torch
from op_checks import small_layer
from targets.ascend.test_benchmark import python

from pypto_ops.registry.samples import layer_samples, vector_ops

pytestmark = pytest.mark.slow

# Runs the script's logic on the cpu target, with no timer and no torch.compile.
DRY_RUN = """
import torch, gpu
gpu.DEVICE, gpu.milliseconds = "cpu", lambda run: (run(), 1.0)[1]
torch.cuda.get_device_name = lambda: "no GPU"
torch.compile = lambda function, **options: function
with torch.no_grad():
    gpu.main()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_gives_no_figure():
    result = python("gpu.py")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Nothing was measured" in result.stderr


def test_every_case_is_checked_and_tabled():
    result = python("-c", DRY_RUN, "--tokens", 40, "--heads", 1, "--rounds", 1)
    assert result.returncode == 0, result.stderr
    rows = result.stdout.splitlines()[4:]
    peers = {row.split(" | ")[0][2:]: row.count("1.00") for row in rows}
    assert peers["linear"] == peers["attention"] == peers["compiled feed-forward block"] == 2
    timed = [op for op in vector_ops() if "quant" not in op]
    calls = [name for op in timed for name in layer_samples(op, small_layer())]
    assert list(peers.values()).count(3) == len(calls)  # these are also held to a copy
