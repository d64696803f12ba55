"""Takes a tiny kernel of each kind from its source to its result, on the NPU."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import pypto_ops
from pypto_ops.cli.selftest.compare import mismatch
from pypto_ops.cli.selftest.isolation import Stopped, isolated
from pypto_ops.errors import ToolchainError
from pypto_ops.registry.op import OPS
from pypto_ops.registry.samples import Operand, Sample
from pypto_ops.runtime import huawei_compiler
from pypto_ops.runtime.emit import rehearsal
from pypto_ops.targets.ascend.executable import AscendExecutable
from pypto_ops.targets.ascend.toolchain import build_kernel

_SECONDS_PER_STEP = 300
_X = Operand((32, 32), torch.float16)
KINDS = {
    "vector": Sample("add", (_X, _X), 0),
    "cube": Sample("matmul", (_X, _X), 0),
    "mixed": Sample("linear", (_X, _X, None, "relu"), 0),
}


def probe(kind: str) -> str:
    """Raises a `ToolchainError` that names the first step that failed."""
    step = "start Python"
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            for step in isolated(functools.partial(_steps, kind), log, _SECONDS_PER_STEP):  # noqa: B007
                pass
        except Stopped as stop:
            output = log.read_text(errors="replace")[-6000:]
            advice = "" if huawei_compiler.is_chosen() else huawei_compiler.ADVICE
            raise ToolchainError(f"could not {step}: {stop}\n{output}{advice}") from None
    return "compiled, launched and right"


def _steps(kind: str) -> Iterator[str]:
    """Names each step before it takes it."""
    sample = KINDS[kind]
    is_huaweis = huawei_compiler.is_chosen()
    if not is_huaweis:
        yield "compile it"
        with rehearsal("ascend") as variants:
            sample.run()
        kernel = variants[0].translate()
        library = build_kernel(kernel, _SECONDS_PER_STEP)
        yield "load it"
        AscendExecutable(kernel, library)
    yield "copy a tensor to the NPU and back"
    torch.ones(1).to("npu").cpu()
    yield "compile and launch it with Huawei's pypto_pro" if is_huaweis else "launch it"
    with pypto_ops.target("ascend"):
        (result,) = sample.run(lambda x: x.to("npu"))
    yield "run it to its end"
    result = result.cpu()
    yield "get the right result"
    if problem := mismatch(sample, [result], sample.run(torch.Tensor.double, OPS[sample.op].eager)):
        raise SystemExit(problem)
