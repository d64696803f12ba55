"""Takes each piece of synchronization out of each library kernel, and expects a finding."""

import re
from pathlib import Path

import pytest
import torch
from support import randn

import pypto_ops
from pypto_ops.ir.nodes import Op, blocks_of, walk
from pypto_ops.runtime.emit import rehearsal
from pypto_ops.runtime.simulation import SimTarget, Simulation

ops = torch.ops.pypto
SYNC_FAMILIES = ("flag", "cross_core", "barrier", "mutex", "sync_all")


def half(*shape):
    return randn(*shape, dtype=torch.float16).requires_grad_()


def and_backward(*outs):
    torch.autograd.backward(outs, [torch.randn_like(out) for out in outs])


def int8(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8)


def attend():
    q, k, v, mask = half(1, 2, 260, 16), half(1, 1, 390, 16), half(1, 1, 390, 16), half(260, 390)
    and_backward(ops.attention(q, k, v, mask))


# Large enough for one core to go round each ring more than once.
ROWS = (9, 4096)
WORKLOADS = {
    "add": lambda: ops.add(half(*ROWS), half(*ROWS), 2),
    "linear": lambda: ops.linear(half(300, 600), half(300, 600), half(300), "gelu", half(300, 300)),
}
SLOW_WORKLOADS = {
    "linear_backward": lambda: and_backward(
        ops.linear(half(600, 600), half(600, 600), half(600), "gelu")
    ),
    "softmax": lambda: and_backward(ops.softmax(half(*ROWS))),
    "layer_norm": lambda: and_backward(ops.layer_norm(half(*ROWS), half(4096), half(4096))),
    "add_rms_norm": lambda: ops.add_rms_norm(half(*ROWS), half(*ROWS), half(4096)),
    "swiglu": lambda: and_backward(ops.swiglu(half(*ROWS), half(*ROWS))),
    "rope": lambda: ops.rope(half(1, 4, 200, 128), half(200, 128), half(200, 128)),
    "quant_matmul": lambda: ops.quant_matmul(
        int8(300, 900), int8(900, 300), randn(300), randn(300), randn(300)
    ),
    "attention": attend,
}

# (kernel, what is removed) -> why the kernel is still right without it.
JUSTIFIED = {}


def record_launches(workload, monkeypatch):
    launches, launch = {}, Simulation.launch

    def record(self, values, block_dim, stream):
        launches.setdefault(self._executable.legend.kernel, (values, block_dim))
        launch(self, values, block_dim, stream)

    with monkeypatch.context() as patch, pypto_ops.target("sim"):
        patch.setattr(Simulation, "launch", record)
        patch.setattr(SimTarget, "workers", lambda self, core: 1)
        workload()
    return launches


def mutations(kernel):
    """Changes `kernel` in one way for each step, and yields what it removed."""
    for program in kernel.programs:
        blocks = [
            program.body,
            *(b for statement in walk(program.body) for b in blocks_of(statement)),
        ]
        for block in blocks:
            for position, call in enumerate(list(block)):
                if isinstance(call, Op) and call.definition.family in SYNC_FAMILIES:
                    del block[position]
                    yield f"{program.core.value}: {call.location.text.strip()}"
                    block.insert(position, call)
        for group in program.groups:
            if any(ids := group.mutex_ids):
                group.mutex_ids = ((),) * len(ids)
                yield f"{program.core.value}: the ids of {group.name}"
                group.mutex_ids = ids


def survivors_of(workload, monkeypatch):
    survivors, count = set(), 0
    launches = record_launches(workload, monkeypatch)
    for kernel, (values, block_dim) in launches.items():
        for removed in mutations(kernel):
            count += 1
            try:
                with pypto_ops.findings("raise"):
                    SimTarget().build(kernel, 600).launch(values, block_dim, None)
                survivors.add((kernel.name, removed))
            except pypto_ops.SanitizerError:
                pass
    assert count >= 2 * len(launches) > 0
    return survivors


@pytest.mark.parametrize(
    "name", [*WORKLOADS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_WORKLOADS)]
)
def test_every_removal_is_reported(name, monkeypatch):
    survivors = survivors_of((WORKLOADS | SLOW_WORKLOADS)[name], monkeypatch)
    assert sorted(survivors - JUSTIFIED.keys()) == []


def test_the_workloads_launch_every_kernel():
    folder = Path(pypto_ops.__file__).parent / "kernels"
    sources = "".join(file.read_text() for file in folder.glob("*.py"))
    with rehearsal("sim") as variants:
        for workload in (WORKLOADS | SLOW_WORKLOADS).values():
            workload()
    declared = re.findall(r"@pl\.jit\(.*?\)\ndef (\w+)", sources, re.DOTALL)
    assert {variant.name for variant in variants} == set(declared)
