"""get_platform_info, against an imitation of the few torch_npu calls that it makes."""

import pytest
from catalog import examples

import pypto_ops
from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.platform import PlatformInfo
from pypto_ops.targets.ascend import AscendTarget


def test_without_an_npu_it_is_a_950pr():
    assert pypto_ops.get_platform_info() == PlatformInfo("DAV_3510", 28, 28, 56, "a5")


def test_block_counts_come_from_the_device(fake_npu):
    assert pypto_ops.get_platform_info() == PlatformInfo("DAV_3510", 32, 32, 64, "a5")
    assert [AscendTarget().workers(core) for core in CoreKind] == [32, 64]


def test_another_chip_is_refused_before_anything_is_built(fake_npu):
    fake_npu.name = "Ascend910B4"
    assert pypto_ops.get_platform_info(force_refresh=True).arch == ""
    with pytest.raises(pypto_ops.ToolchainError, match="Ascend910B4, and not an Ascend 950"):
        AscendTarget().build(examples.shared_ids[None, 1].translate(None, None), 60)
