import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_allocations():
    """In deterministic mode `torch.empty` fills with NaN, so a skipped element cannot pass."""
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)
