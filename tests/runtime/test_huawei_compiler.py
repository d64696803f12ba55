"""Against an imitation of Huawei's `pypto_pro`, which runs the copies that it is given on `cpu`."""

import contextlib
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from support import randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.cli import main
from pypto_ops.runtime import huawei_compiler, selection, tilingkey
from pypto_ops.targets.ascend import AscendTarget, device


class OnCpuTensors(AscendTarget):
    device_types = ("cpu",)


class TheirKernel:
    def __init__(self, kernel, launches):
        self._kernel, self._launches = kernel, launches

    def __getitem__(self, config):
        def launch(*args):
            self._launches.append((self._kernel, config, args))
            with pypto_ops.target("cpu"):
                self._kernel[config](*args)

        return launch


@pytest.fixture
def npu(monkeypatch, request):
    """A target of its own, so that the test finds no variant or plan that another has left."""
    fake = SimpleNamespace(is_current_stream_capturing=lambda: False)
    fake.device = fake.stream = contextlib.nullcontext
    monkeypatch.setattr(device, "npu", lambda: fake)
    monkeypatch.setitem(selection._TARGETS, request.node.name, f"{__name__}:OnCpuTensors")
    monkeypatch.setenv("PYPTO_ASCEND_COMPILER", "huawei")
    with pypto_ops.target(request.node.name):
        yield fake


@pytest.fixture
def launches(npu, monkeypatch):
    launches, language = [], ModuleType("pypto_pro.language")
    vars(language).update({name: getattr(pl, name) for name in dir(pl) if name[0] != "_"})
    language.__file__ = "/cann/pypto_pro/language/__init__.py"
    language.jit = lambda **options: lambda body: TheirKernel(pl.jit(**options)(body), launches)
    modules = {"": SimpleNamespace(language=language), ".language": language}
    for name, module in (modules | {".runtime.tilingkey": tilingkey}).items():
        monkeypatch.setitem(sys.modules, f"pypto_pro{name}", module)
    yield launches
    huawei_compiler._kernel_copy.cache_clear()
    for name in [x for x in sys.modules if x.startswith(f"{huawei_compiler._PACKAGE}.")]:
        del sys.modules[name]


def test_an_op_and_its_replay_are_launched_on_the_copy(launches, poisoned_allocations):
    for _ in range(2):
        x, y = randn(5, 37), randn(37)
        assert torch.equal(torch.ops.pypto.add(x, y, 0.5), x + 0.5 * y)
    kernel, (stream, _, key, dtypes), (*_, alpha, tiling) = launches[-1]
    assert len(launches) == 2 and (stream, key["Scaled"], alpha) == (None, 1, 0.5)
    assert dtypes == dict.fromkeys(["x", "y", "out"], pl.DT_FP32)
    assert kernel.__module__ == "pypto_ops_for_huawei.add"
    assert type(tiling).__module__ == "pypto_ops_for_huawei.elementwise"


def test_generated_kernels_are_launched_under_names_of_their_own(launches, op_by_op):
    x = randn(5, 37)
    for chain in (lambda x: (x + x).relu() * 2, lambda x: (x + x).abs() * 2):
        assert torch.equal(torch.compile(chain, backend="pypto")(x), chain(x))
    assert len({kernel._options.name for kernel, _, _ in launches}) == 2


def test_a_launch_cannot_be_captured(launches, npu):
    npu.is_current_stream_capturing = lambda: True
    with pytest.raises(pypto_ops.LaunchError, match="add: a graph cannot capture"):
        torch.ops.pypto.add(randn(3), randn(3))
    assert launches == []


def test_a_refusal_is_a_toolchain_error(launches):
    refusal = mock.patch.object(TheirKernel, "__getitem__", side_effect=KeyError("no such op"))
    with refusal, pytest.raises(pypto_ops.ToolchainError, match=r"launch add: 'no such op'"):
        torch.ops.pypto.add(randn(3), randn(3))


def test_a_users_kernel_stays_with_our_compiler(launches):
    @pl.jit
    def idle(x: pl.Ptr[pl.DT_FP32]):
        pass

    with mock.patch.object(OnCpuTensors, "build") as build:
        idle(randn(3))
    assert build.return_value.launch.call_count == 1 and launches == []


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize(
    "value, language, message",
    [
        ("Huawei's", pl, 'must be pypto-ops or huawei, got "Huawei\'s"'),
        ("huawei", pl, "only pypto-ops under that name"),
        ("huawei", None, "pypto_pro does not import"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(monkeypatch, capsys, value, language, message):
    monkeypatch.setenv("PYPTO_ASCEND_COMPILER", value)
    monkeypatch.setitem(sys.modules, "pypto_pro.language", language)
    with pytest.raises(pypto_ops.ToolchainError, match=message):
        torch.ops.pypto.add(randn(3), randn(3))
    assert main(["doctor", "ascend"]) == 1
    assert message in capsys.readouterr().out


def test_doctor_names_the_package_and_prebuild_refuses(launches, capsys):
    main(["doctor", "ascend"])
    assert "PyPTO compiler: Huawei's pypto_pro, in /cann/pypto_pro" in capsys.readouterr().out
    assert main(["prebuild"]) == 1
    assert "nothing to prebuild" in capsys.readouterr().err


@pytest.mark.usefixtures("npu", "fake_cann")
def test_a_refusal_by_bisheng_names_the_other_way(monkeypatch):
    monkeypatch.delenv("PYPTO_ASCEND_COMPILER")
    monkeypatch.setenv("PYPTO_BISHENG_FLAGS", "--fail")
    with pytest.raises(
        pypto_ops.ToolchainError, match="told to fail\nPYPTO_ASCEND_COMPILER=huawei"
    ):
        torch.ops.pypto.add(randn(3), randn(3))
