import time

import pytest
import torch

import pypto_ops


@pytest.mark.parametrize("device", [0, "npu", "npu:0", torch.device("npu", 0)])
def test_the_device_can_be_named_in_every_way(device):
    torch.npu.set_device(device)
    torch.npu.synchronize(device)
    with torch.npu.device(device):
        assert torch.ones(1, device=device).device == torch.device("npu", 0)
    assert "Ascend950" in torch.npu.get_device_name(device)


def test_other_devices_are_refused():
    for use in (torch.npu.set_device, torch.npu.Stream, torch.ones(1).to):
        with pytest.raises(pypto_ops.PyptoError, match="there is no npu:3"):
            use("npu:3")
    with pytest.raises(pypto_ops.PyptoError, match="expected an npu device, got cpu"):
        torch.npu.set_device("cpu")


def test_properties_agree_with_the_platform():
    properties, platform = torch.npu.get_device_properties(0), pypto_ops.get_platform_info()
    assert properties.cube_core_num == platform.cube_core_num
    assert properties.vector_core_num == platform.vector_core_num


def test_the_current_stream_follows_with_blocks():
    outer, inner = torch.npu.Stream(), torch.npu.Stream()
    with torch.npu.stream(outer):
        with inner:
            assert torch.npu.current_stream() == inner != outer
            torch.ones(1, device="npu").record_stream(inner)
        assert torch.npu.current_stream() == outer
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_events_measure_milliseconds_once_recorded():
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    time.sleep(0.01)
    torch.npu.current_stream().record_event(end).synchronize()
    assert start.elapsed_time(end) >= 10
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(torch.npu.Event())


def test_memory_is_counted_until_its_last_view_goes():
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    view = torch.zeros(1000, device="npu")[:1]
    assert torch.npu.memory_allocated() == before + 4000
    del view
    assert torch.npu.memory_allocated() == before
    assert torch.npu.max_memory_allocated() == before + 4000


def test_seeds_repeat():
    torch.npu.manual_seed(5)
    first = torch.randn(4, device="npu")
    torch.manual_seed(5)
    assert torch.equal(first, torch.randn(4, device="npu"))
