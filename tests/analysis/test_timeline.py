import json
from xml.etree import ElementTree

import catalog
import pytest
from expecttest import assert_expected_inline
from language import test_simt_teams
from support import poisoned, randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.analysis import costs
from pypto_ops.ir.ops.table import OPS, Role

Matrix = pl.Tensor[[pl.DYNAMIC, 128], pl.DT_FP32]


def make_kernel(depth, name=None):
    @pl.jit(name=name or f"depth_{depth}")
    def kernel(x: Matrix, out: Matrix):
        kind = pl.TileType(shape=[64, 128], dtype=pl.DT_FP32)
        inputs = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1][:depth])
        outputs = pl.make_tile_group(type=kind, addrs=0x10000, mutex_ids=[2, 3][:depth])
        with pl.section_vector():
            for i in pl.range(pl.get_block_idx(), x.shape[0] // 64, pl.get_block_num()):
                source, result = inputs.next(), outputs.next()
                pl.load_tile(source, x, [i, 0])
                pl.exp(result, source)  # 1 < 2 & "so on"
                pl.store_tile(out, result, [i, 0])

    return kernel


def profile_of(kernel, tiles=8, blocks=1):
    with pypto_ops.profile() as profile:
        kernel[None, blocks](randn(64 * tiles, 128), poisoned(64 * tiles, 128))
    return profile


def spans(profile, name):
    return [span for span in profile._timelines[0].spans if span.op.definition.name == name]


def test_a_second_buffer_lets_loads_overlap_the_computation():
    single, double = profile_of(make_kernel(1)), profile_of(make_kernel(2))
    for load, previous in zip(spans(single, "load")[1:], spans(single, "exp"), strict=False):
        assert load.start == previous.end
    for load, previous in zip(spans(double, "load")[1:], spans(double, "exp"), strict=False):
        assert load.start < previous.end
    waits = [
        {(s.pipe.name, s.blocker_pipe.name) for s in p._timelines[0].stalls}
        for p in (single, double)
    ]
    assert ("MTE2", "V") in waits[0] - waits[1]


def test_one_tile_takes_the_sum_of_its_costs():
    transfer = costs.TRANSFER_START + 64 * 128 * 4 / costs.L2_BYTES_PER_CYCLE
    exp = costs.VECTOR_START + 128 * costs.SLOW_VECTOR_FACTOR
    time = profile_of(make_kernel(1), tiles=1)._timelines[0].microseconds
    assert time == pytest.approx((2 * transfer + exp) / costs.CYCLES_PER_MICROSECOND)


def test_blocks_beyond_the_chip_wait_their_turn():
    kernel = make_kernel(1)
    one_wave, two_waves = (profile_of(kernel, n, n)._timelines[0].microseconds for n in (56, 57))
    assert two_waves == pytest.approx(2 * one_wave)


def test_every_op_that_touches_data_takes_time():
    with pypto_ops.profile() as profile:
        for check in (*catalog.CHECKS, lambda: test_simt_teams.test_atomics("sim")):
            check()
    timed = {span.op.definition.name for timeline in profile._timelines for span in timeline.spans}
    with_data = {
        name
        for name, op in OPS.items()
        if any(role & (Role.READ | Role.WRITE) for role in op.roles.values())
    }
    assert with_data - timed == set()


def test_table():
    assert_expected_inline(
        str(profile_of(make_kernel(1))),
        """\
Estimated for an Ascend 950PR by a cost model; not measured on a device.
Launches: 1, 3.87 us in all

depth_1: 3.87 us, block_dim 1, limited by vector pipe MTE2
  pipe         busy (us)  utilization
  vector MTE2       2.07          54%
  vector V          1.54          40%
  vector MTE3       2.07          54%
  longest stalls (us per core)
      2.07  vector V at test_timeline.py:28 waits for MTE2 at test_timeline.py:27
      1.80  vector MTE3 at test_timeline.py:29 waits for V at test_timeline.py:28
      1.35  vector MTE2 at test_timeline.py:27 waits for V at test_timeline.py:28
  buffers: UB 64 of 248 KiB""",
    )


def test_exports_keep_the_users_text_as_text(tmp_path):
    name = '<script>"核" & \x01'
    profile = profile_of(make_kernel(2, name), blocks=2)
    profile.export_svg(tmp_path / "a.svg")
    texts = list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert any(text.startswith('<script>"核" &') for text in texts)
    assert any(text.endswith('# 1 < 2 & "so on"') for text in texts)

    profile.export_chrome_trace(tmp_path / "a.json")
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    ops = [event for event in events if event["ph"] == "X"]
    assert len(ops) == 3 * 8
    assert {event["args"]["kernel"] for event in ops} == {name}
    labels = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert labels == {"block 0 vector", "block 1 vector", "MTE2", "V", "MTE3"}


def test_a_profile_without_launches(tmp_path):
    with pypto_ops.profile() as profile:
        pass
    profile.export_svg(tmp_path / "a.svg")
    assert "Launches: 0" in str(profile)
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
