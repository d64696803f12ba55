import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def on_triton(request, monkeypatch):
    """CPU tensors go through the interpreter. Backward passes may run on other threads."""
    monkeypatch.setenv("PYPTO_TARGET", "triton")
    with torch.device(request.param):
        yield


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    from targets.triton.mock_gpu import MockGpu

    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    return MockGpu(monkeypatch)
