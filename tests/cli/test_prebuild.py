import contextlib
import os
import random
import subprocess
import sys

import pytest
import torch

import pypto_ops
from pypto_ops.cli import main
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import Operand, Sample, library_variants, samples_of
from pypto_ops.runtime.emit import rehearsal

pytestmark = pytest.mark.usefixtures("fake_cann")

DEPLOYED = """
import torch, pypto_ops.standin
pypto_ops.standin.install()
a = torch.zeros(3000, 700, dtype=torch.bfloat16, device="npu")
torch.ops.pypto.matmul(a, a.T)
torch.ops.pypto.add(a, a)
"""


def test_every_public_op_has_samples():
    names = (
        name.removeprefix("pypto::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("pypto::")
    )
    assert {name for name in names if not name.startswith("_")} - {"fused"} == set(public_ops())


def resized(sample, rng):
    """The same call, with each size consistently replaced by another."""
    sizes = {1: 1, 2: rng.choice([1, 2, 4]), 3: rng.choice([1, 3])}
    choices = (
        [2, 16, 64, 128, 256]
        if sample.op in ("attention", "rope", "varlen_attention")
        else [1, 7, 64, 768, 1100]
    )
    if sample.op in ("store_kv", "grouped_mm", "moe_permute", "moe_unpermute"):
        choices = [2, 7, 16, 64]  # some tensors have many axes, and a token has few experts

    def resize(x):
        shape = tuple(sizes.setdefault(n, rng.choice(choices)) for n in x.shape)
        return Operand(shape, x.dtype, x.transposed, values=x.values)

    args = tuple(resize(x) if isinstance(x, Operand) else x for x in sample.args)
    return Sample(sample.op, args, sample.trained)


@pytest.mark.slow
def test_other_shapes_need_no_other_variant():
    rng = random.Random(0)
    with rehearsal("ascend") as launched:
        for op in public_ops():
            # Scales, packed weights and lengths have sizes that follow from others.
            refusals = [pypto_ops.LaunchError] * ("quant" in op or "varlen" in op)
            accepted = 0
            for sample in rng.choices(samples_of(op), k=600):
                with contextlib.suppress(*refusals):
                    resized(sample, rng).run()
                    if (accepted := accepted + 1) == 60:
                        break
            assert accepted >= 20, op
    assert set(map(str, launched)) - set(map(str, library_variants(public_ops()))) == set()


@pytest.mark.slow
def test_a_prebuilt_op_runs_with_no_compiler(monkeypatch, capsys):
    assert main(["prebuild", "--ops", "matmul"]) == 0
    assert "kernel variants are ready" in capsys.readouterr().out
    monkeypatch.delenv("PYPTO_BISHENG")
    monkeypatch.delenv("ASCEND_HOME_PATH")
    monkeypatch.setenv("PYPTO_TARGET", "ascend")
    result = subprocess.run([sys.executable, "-c", DEPLOYED], capture_output=True, text=True)
    with open(os.environ["FAKE_LAUNCHES"]) as launches:
        assert len(launches.readlines()) == 1
    assert "add is not in the kernel cache" in result.stderr


def test_a_missing_or_failing_compiler_stops_it(monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_BISHENG_FLAGS", "--fail")
    assert main(["prebuild", "--ops", "matmul", "--jobs", "1"]) == 1
    assert "told to fail" in capsys.readouterr().err
    monkeypatch.setenv("PYPTO_BISHENG", "no-such-bisheng")
    assert main(["prebuild"]) == 1
    assert "set_env.sh" in capsys.readouterr().err
