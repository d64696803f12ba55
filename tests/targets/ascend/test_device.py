"""get_platform_info, against an imitation of the few torch_npu calls that it makes."""

import sys
from types import SimpleNamespace

import pytest
import torch
from targets.ascend import examples

import pypto_ops
from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.platform import PlatformInfo
from pypto_ops.targets.ascend import AscendTarget


@pytest.fixture
def chip(monkeypatch):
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


def test_without_an_npu_it_is_a_950pr():
    assert pypto_ops.get_platform_info() == PlatformInfo("DAV_3510", 28, 28, 56, "a5")


def test_block_counts_come_from_the_device(chip):
    assert pypto_ops.get_platform_info() == PlatformInfo("DAV_3510", 32, 32, 64, "a5")
    assert [AscendTarget().workers(core) for core in CoreKind] == [32, 64]


def test_another_chip_is_refused_before_anything_is_built(chip):
    chip.name = "Ascend910B4"
    assert pypto_ops.get_platform_info(force_refresh=True).arch == ""
    with pytest.raises(pypto_ops.ToolchainError, match="Ascend910B4, and not an Ascend 950"):
        AscendTarget().build(examples.shared_ids[None, 1].translate(None, None), 60)
