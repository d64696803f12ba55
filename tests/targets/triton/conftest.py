import pytest

pytest.importorskip("triton")


@pytest.fixture
def on_triton(each_device, monkeypatch):
    """CPU tensors go through the interpreter. Backward passes may run on other threads."""
    monkeypatch.setenv("PYPTO_TARGET", "triton")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    from targets.triton.mock_gpu import MockGpu

    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    return MockGpu(monkeypatch)
