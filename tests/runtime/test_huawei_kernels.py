"""Against an imitation of how Huawei's `pypto_pro` launches, which is all that is touched."""

import importlib
import sys

import pytest
import torch

import pypto_ops
from pypto_ops.cli import main
from pypto_ops.frontend.dependencies import Dependencies
from pypto_ops.runtime import huawei_kernels

JIT = """
class _TileJitKernel:
    def __init__(self):
        self.__name__ = "double"
        self.launches = []

    def __getitem__(self, key):
        def launcher(x, out):
            self.launches.append(key)
            out.copy_(2 * x)

        return launcher

    def __call__(self, x, out):
        self.launches.append(1)
        out.copy_(2 * x)
"""


@pytest.fixture(params=["imported later", "imported first"])
def kernel(request, tmp_path, monkeypatch):
    folder = tmp_path / "pypto_pro/runtime"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "jit.py").write_text(JIT)
    monkeypatch.setattr(huawei_kernels, "launched", set())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYPTO_TARGET", raising=False)
    names = ("pypto_pro", "pypto_pro.runtime", "pypto_pro.runtime.jit")
    for name in names:
        monkeypatch.setitem(sys.modules, name, None)  # so that what was there comes back
        del sys.modules[name]
    if request.param == "imported first":
        finders = [x for x in sys.meta_path if not isinstance(x, huawei_kernels._Finder)]
        monkeypatch.setattr(sys, "meta_path", finders)
        importlib.import_module(names[-1])
        huawei_kernels.guard()
    return importlib.import_module(names[-1])._TileJitKernel()


def test_a_custom_op_launches_it_on_real_tensors_only(kernel):
    @pypto_ops.custom_op(f"huawei_test::double_{id(kernel)}")
    def double(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        kernel[None, 4](x, out)
        return out

    compiled = torch.compile(lambda x: double(x) + 1, backend="aot_eager", fullgraph=True)
    with pypto_ops.target("ascend"):
        assert compiled(torch.ones(3)).tolist() == [3] * 3
    assert double(torch.ones(3, device="meta")).is_meta
    assert kernel.launches == [(None, 4)]


def test_what_needs_our_compiler_says_so(kernel):
    x, launcher = torch.ones(3), kernel[None, 4]
    for launch in (kernel, launcher):
        for context in (pypto_ops.target("sim"), pypto_ops.profile()):
            with context, pytest.raises(pypto_ops.LaunchError, match="Huawei's pypto_pro made"):
                launch(x, x)
        with pytest.raises(pypto_ops.LaunchError, match="the cpu target cannot run double"):
            launch(x, x)
        with pytest.raises(pypto_ops.LaunchError, match="real tensors beside meta"):
            launch(x, x.to("meta"))
        with pytest.raises(pypto_ops.LaunchError, match="Huawei's pypto_pro made"):
            pypto_ops.emit(launch, x, x, target="ascend")
    assert kernel.launches == []
    with pypto_ops.target("ascend"):
        kernel(x, x)
    assert kernel.launches == [1]


def test_huaweis_own_code_is_not_searched_for_a_users_edits(kernel):
    """A custom op's fingerprint would take many minutes."""
    dependencies = Dependencies([lambda: kernel.configure()])
    type(kernel).configure = None
    assert not dependencies.have_changed()


def test_the_emit_command_names_a_kernel_that_it_cannot_write(
    kernel, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(torch, "npu", kernel, raising=False)  # so that no stand-in is installed
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("PYPTO_TARGET", "ascend")
    (tmp_path / "script.py").write_text("import torch\ntorch.npu(torch.ones(1), torch.ones(1))")
    assert main(["emit", str(tmp_path / "script.py")]) == 1
    assert "double is left out. Huawei's pypto_pro made" in capsys.readouterr().err
