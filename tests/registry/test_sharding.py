import os
import subprocess
import sys
from pathlib import Path

import pytest

from pypto_ops.registry.op import OPS


@pytest.mark.parametrize("depth", ["quick", pytest.param("exhaustive", marks=pytest.mark.slow)])
def test_two_ranks_match_one(depth, tmp_path):
    script = Path(__file__).with_name("sharded_ranks.py")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, script, rank, tmp_path / "store", depth] for rank in "01"]
    with subprocess.Popen(commands[1], env=env, stdout=subprocess.DEVNULL) as second:
        try:
            first = subprocess.run(
                commands[0], env=env, capture_output=True, text=True, timeout=900
            )
            assert first.returncode == 0, first.stderr
            assert second.wait(timeout=60) == 0
        finally:
            second.kill()
    assert first.stdout.startswith("checked")


def test_every_library_op_has_a_rule():
    # The backend only ever sees local tensors.
    assert {name for name, op in OPS.items() if op.plan and not op.sharding} == {
        "fused",
        "_fused_siblings",
        "_fused_into",
    }


@pytest.mark.parametrize(
    "imports",
    [
        "import pypto_ops; assert DTENSOR not in sys.modules; import torch._dynamo",
        pytest.param("import torch.distributed.tensor, pypto_ops", marks=pytest.mark.slow),
    ],
)
def test_rules_arrive_whichever_is_imported_first(imports):
    program = f"""import sys
DTENSOR = "torch.distributed.tensor"
{imports}
from torch.distributed.tensor import DTensor
assert torch.ops.pypto.add.default in DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
"""
    subprocess.run([sys.executable, "-c", program], check=True)
