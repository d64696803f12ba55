import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def op_by_op(monkeypatch):
    """Compiles CPU graphs as npu ones are, which saves the seconds that Inductor's C++ takes."""
    monkeypatch.setattr("pypto_ops.inductor.backend._suits_inductor", lambda module: False)
