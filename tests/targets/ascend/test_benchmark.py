import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"

# Runs the script's logic on the cpu target, with plain PyTorch in place of torch_npu's ops.
DRY_RUN = """
import torch, torch.nn.functional as F, pypto_ops.standin
pypto_ops.standin.install()
import npu, npu_cases, torch_npu

def attend(q, k, v, scale, **layout):
    return [F.scaled_dot_product_attention(q, k, v, scale=scale)]

vars(torch_npu).update(
    npu_rms_norm=lambda x, w, eps: [F.rms_norm(x, w.shape, w, eps)],
    npu_add_rms_norm=lambda x, y, w, eps: [F.rms_norm(x + y, w.shape, w, eps)],
    npu_swiglu=lambda x, dim: F.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1],
    npu_rotary_mul=npu_cases.rope,
    npu_fusion_attention=attend,
    npu_fused_infer_attention_score=attend,
    npu_quant_matmul=lambda a, b, scale, pertoken_scale, output_dtype: (
        a.float() @ b.float() * scale * pertoken_scale[:, None]
    ).to(output_dtype),
)
npu.require_ascend_950 = lambda: None
with torch.no_grad(), pypto_ops.target("cpu"):
    npu.main()
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)


def test_without_an_npu_it_gives_no_figure(tmp_path):
    result = python("npu.py", "--plot", tmp_path / "plot.svg")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Nothing was measured: no NPU was found" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_every_case_is_checked_tabled_and_plotted(tmp_path):
    sizes = ["--tokens", 40, "--heads", 1, "--rounds", 1]
    result = python("-c", DRY_RUN, *sizes, "--plot", tmp_path / "plot.svg")
    assert result.returncode == 0, result.stderr
    names = [row.split(" | ")[0][2:] for row in result.stdout.splitlines()[4:]]
    assert len(names) == 13
    assert all(name in (tmp_path / "plot.svg").read_text() for name in names)
