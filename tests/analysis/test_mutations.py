"""Takes each piece of synchronization out of each library kernel, and expects a finding."""

import pytest
import torch
from support import randn

import pypto_ops
from pypto_ops.ir.nodes import Op, blocks_of, walk
from pypto_ops.runtime.simulation import SimTarget, Simulation

ops = torch.ops.pypto
SYNC_FAMILIES = ("flag", "cross_core", "barrier", "mutex", "sync_all")


def half(*shape):
    return randn(*shape, dtype=torch.float16).requires_grad_()


def and_backward(*outs):
    torch.autograd.backward(outs, [torch.randn_like(out) for out in outs])


# Large enough for one core to go round each ring more than once.
WORKLOADS = {
    "add": lambda: ops.add(half(5, 4096), half(5, 4096), 2),
    "linear": lambda: ops.linear(half(300, 600), half(300, 600), half(300), "gelu", half(300, 300)),
}
SLOW_WORKLOADS = {
    "linear_backward": lambda: and_backward(
        ops.linear(half(600, 600), half(600, 600), half(600), "gelu")
    ),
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
    assert survivors_of((WORKLOADS | SLOW_WORKLOADS)[name], monkeypatch) <= JUSTIFIED.keys()
