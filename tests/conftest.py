import contextlib
import faulthandler
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from op_checks import NOT_ON_TRITON

import pypto_ops
from pypto_ops.runtime import simulation
from pypto_ops.runtime.plan_cache import plans
from pypto_ops.targets.host.toolchain import available_instruction_sets

FAKE_BISHENG = shlex.join(
    [sys.executable, str(Path(__file__).parent / "targets/ascend/fake_bisheng.py")]
)


# In seconds. A test may be the one that builds the engine, on a machine that is slow and busy.
TIME_LIMIT, SLOW_TIME_LIMIT = 300, 1800
UNCAPTURED_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[UNCAPTURED_STDERR] = os.dup(2)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that hangs, even in native code, ends its process with a traceback."""
    if marker := item.get_closest_marker("time_limit"):
        (seconds,) = marker.args
    else:
        seconds = SLOW_TIME_LIMIT if item.get_closest_marker("slow") else TIME_LIMIT
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[UNCAPTURED_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fused_results(monkeypatch):
    """`sim` then takes all results from the fused form, so that every test checks that pass."""
    monkeypatch.setattr(simulation, "may_change_results", lambda kernel: True)


def pytest_generate_tests(metafunc):
    is_portable = not metafunc.definition.get_closest_marker("cpu_only")
    if "each_device" in metafunc.fixturenames and is_portable and torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode
        metafunc.parametrize("each_device", ["cpu", "cuda"], indirect=True)


@pytest.fixture
def each_device(request):
    """Where there is a GPU, the test runs again with that as the default device."""
    device = getattr(request, "param", "cpu")
    if device == "cuda" and request.node.callspec.params.get("op") in NOT_ON_TRITON:
        pytest.skip("the triton target refuses this op")
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        yield


@pytest.fixture
def poisoned_allocations():
    """In deterministic mode `torch.empty` fills with NaN, so a skipped element cannot pass."""
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def fresh_plans():
    """A test that counts plans or patches a policy must meet no cached plan, and leave none."""
    plans.clear()
    yield
    plans.clear()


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


@pytest.fixture
def op_by_op(monkeypatch):
    """Compiles CPU graphs as npu ones are, which saves the seconds that Inductor's C++ takes."""
    monkeypatch.setattr("pypto_ops.inductor.backend.suits_inductor", lambda *_: False)


@pytest.fixture
def fake_cann(tmp_path, monkeypatch):
    """A CANN install that has an empty PTO-ISA and the fake bisheng."""
    home = tmp_path / "cann"
    (home / "include/pto").mkdir(parents=True)
    (home / "include/pto/pto-inst.hpp").touch()
    for name in ("ASCEND_TOOLKIT_HOME", "PYPTO_PTO_INCLUDE", "PYPTO_BISHENG_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    monkeypatch.setenv("PYPTO_BISHENG", FAKE_BISHENG)
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FAKE_COMMANDS", str(tmp_path / "commands"))
    monkeypatch.setenv("FAKE_LAUNCHES", str(tmp_path / "launches"))
    return home


@pytest.fixture
def fake_npu(monkeypatch):
    """Imitates the few torch_npu calls that describe the device, and returns its properties."""
    properties = SimpleNamespace(name="Ascend950DT_9581", cube_core_num=32, vector_core_num=64)
    npu = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 1,
        get_device_name=lambda: properties.name,
        get_device_properties={1: properties}.get,
    )
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu._C", SimpleNamespace())
    pypto_ops.get_platform_info(force_refresh=True)
    return properties
