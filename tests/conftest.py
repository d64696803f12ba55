import pytest
import torch

import pypto_ops
from pypto_ops.targets.host.toolchain import available_instruction_sets


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_allocations():
    """In deterministic mode `torch.empty` fills with NaN, so a skipped element cannot pass."""
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


def _instruction_sets():
    """The best runs by default. Each of the others needs an engine of its own, so is slow."""
    best, *others = available_instruction_sets()
    return [best, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


@pytest.fixture(params=_instruction_sets())
def instruction_set(request, monkeypatch):
    """Applies to kernels that are defined inside the test."""
    monkeypatch.setenv("PYPTO_CPU_ISA", request.param)


@pytest.fixture(params=["cpu", "sim"])
def host_target(request):
    with pypto_ops.target(request.param):
        yield
