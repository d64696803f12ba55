"""From an op to the launch stub, through the stand-in device and the fake bisheng.

The stub is real C++, and logs what it would pass to the kernel. No kernel runs.
"""

import json
import os
import weakref
from dataclasses import dataclass

import pytest
import torch
from catalog import examples

import pypto_ops
import pypto_ops.language as pl
from pypto_ops import standin
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import samples_of
from pypto_ops.runtime.platform import PlatformInfo

standin.install()


@pytest.fixture(autouse=True)
def on_ascend(fake_cann, monkeypatch):
    monkeypatch.setenv("PYPTO_TARGET", "ascend")

    def refuse(*args):
        raise AssertionError("a launch must not wait for the device")

    monkeypatch.setattr(torch.npu, "synchronize", refuse)
    monkeypatch.setattr(torch.npu.Stream, "synchronize", refuse)


def note(event):
    with open(os.environ["FAKE_LAUNCHES"], "a") as log:
        print(json.dumps(event), file=log)


def log():
    """A launch is a list of the block count, the stream's handle and the entry's arguments."""
    with open(os.environ["FAKE_LAUNCHES"]) as file:
        return [json.loads(line) for line in file]


class WatchedStream(torch.npu.Stream):
    """On a real stream, reading the handle drains torch_npu's task queue."""

    @property
    def npu_stream(self):
        note("drain")
        return self.handle

    @property
    def handle(self):
        return 0x7F00_0000_0000 + self.stream_id


def npu(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


@dataclass
class Mixture:
    flag: bool
    size: int
    gain: float
    switches: "bool[3]"
    steps: "int[2]"


@pl.jit
def takes_everything(
    small: pl.DT_INT8,
    x: pl.Tensor[[pl.DYNAMIC, 8, pl.DYNAMIC], pl.DT_FP32],
    word: pl.DT_UINT16,
    absent: pl.Ptr[pl.DT_FP16],
    huge: pl.DT_UINT64,
    scale: pl.DT_FP32,
    tiling: Mixture,
):
    with pl.section_vector():
        pl.system.bar_all()


@pl.jit
def takes_one(x: pl.Ptr[pl.DT_FP32]):
    with pl.section_vector():
        pl.system.bar_all()


def test_arguments_reach_the_entry_intact():
    x = npu(4, 8, 5)[1:]
    tiling = Mixture(True, -(2**40), 1e39, [False, True, True], [7, -8])
    takes_everything[None, 3](-5, x, 65535, None, 2**64 - 1, 0.25, tiling)
    ((blocks, _, *arguments),) = log()
    assert blocks == 3
    assert arguments[:8] == [-5, x.data_ptr(), 3, 5, 65535, 0, 2**64 - 1, 0.25]
    assert arguments[8:] == [1, -(2**40), float("inf"), 0, 1, 1, 7, -8]


def test_an_op_launches_once_per_core_on_the_current_stream():
    x, y = npu(4096, 1024), npu(4096, 1024)
    for stream in (WatchedStream(), WatchedStream()):  # the second call is a replay
        with torch.npu.stream(stream):
            out = torch.ops.pypto.add(x, y)
        assert log()[-2] == "drain"
        assert log()[-1][:5] == [56, stream.handle, x.data_ptr(), y.data_ptr(), out.data_ptr()]
    assert len(log()) == 4


def test_a_mixed_kernel_launches_once_per_cube_core():
    x, weight = npu(4096, 64, dtype=torch.bfloat16), npu(4096, 64, dtype=torch.bfloat16)
    torch.ops.pypto.linear(x, weight, activation="relu")
    assert [launch[0] for launch in log()] == [28]


def test_a_compiled_graph_launches_its_generated_kernel():
    x, weight = npu(64, 64), npu(64, 64)
    torch.compile(lambda x, weight: x @ weight + x, backend="pypto")(x, weight)
    (launch,) = log()
    assert {x.data_ptr(), weight.data_ptr()} < set(launch)


def test_a_graphs_launches_share_one_look_at_the_stream_and_keep_to_its_limit(limited):
    def function(x, y):
        return torch.ops.pypto.add(torch.ops.pypto.add(x, x)[1024:], y[1024:])

    compiled, stream = torch.compile(function, backend="pypto"), WatchedStream()
    for x, y in [(npu(4096, 1024), npu(4096, 1024)) for _ in range(2)]:
        with torch.npu.stream(stream):
            out = compiled(x, y)
        drain, first, second = log()[-3:]
        assert (drain, first[:4]) == ("drain", [56, stream.handle, x.data_ptr(), x.data_ptr()])
        assert second[:5] == [
            56,
            stream.handle,
            first[4] + 2**22,
            y[1024].data_ptr(),
            out.data_ptr(),
        ]
    with torch.npu.stream(stream):
        function(x, y)
    assert [log()[-3][5:], log()[-1][5:]] == [first[5:], second[5:]]
    with torch.npu.stream(limited):
        compiled(x, y)
    assert [launch[0] for launch in log()[-2:]] == [9, 9]


@pytest.mark.slow
@pytest.mark.parametrize("op", public_ops())
def test_every_op_and_its_gradient_launch_on_npu_tensors(op):
    results = samples_of(op)[0].run(lambda x: x.to("npu"))
    assert {x.device.type for x in results} == {"npu"}
    assert any(results[0].data_ptr() in launch for launch in log())


def test_a_given_stream_is_used_and_keeps_the_tensors_alive(monkeypatch):
    x, stream, kept = npu(8), WatchedStream(), []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: kept.append(args))
    takes_one[stream, 2](x)
    assert log() == ["drain", [2, stream.handle, x.data_ptr()]]
    assert [(tensor is x, on) for tensor, on in kept] == [(True, stream)]


@dataclass
class Long:
    items: "int[100]"


@pl.jit
def takes_a_long_array(x: pl.Ptr[pl.DT_FP32], tiling: Long):
    with pl.section_vector():
        pl.system.bar_all()


def test_a_long_array_is_copied_on_the_stream_before_the_queue_is_drained(monkeypatch):
    stream, copies = WatchedStream(), []

    def copy(tensor, device, non_blocking):
        note(["copy", non_blocking, torch.npu.current_stream() is stream])
        copies.append(torch.empty_like(tensor, device=device).copy_(tensor))
        return copies[0]

    x = npu(8)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: note("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    takes_a_long_array[stream, 1](x, Long(list(range(100))))
    launch = [1, stream.handle, x.data_ptr(), copies[0].data_ptr()]
    assert log() == ["pin", ["copy", True, True], "drain", launch]
    assert copies[0].cpu().tolist() == list(range(100))


def test_a_wrong_stream_is_refused(monkeypatch):
    with pytest.raises(TypeError, match=r"must be None or a torch\.npu\.Stream, got 7"):
        takes_one[7, 1](npu(8))
    monkeypatch.setattr(WatchedStream, "device", torch.device("npu", 1))
    with pytest.raises(
        pypto_ops.LaunchError, match="stream is on npu:1, but the tensors are on npu:0"
    ):
        takes_one[WatchedStream(), 1](npu(8))


def test_blocks_that_wait_for_each_other_must_fit_the_chip():
    tensors = npu(3, 2, 5), npu(3, 4, 16), npu(3, 4, 16)
    examples.between_blocks[None, 56](*tensors)
    with pytest.raises(pypto_ops.LaunchError, match="cannot exceed the 56 that run at once"):
        examples.between_blocks[None, 57](*tensors)
    assert [launch[0] for launch in log()] == [56]


def test_a_launch_that_the_runtime_refuses_raises(monkeypatch):
    takes_one(npu(8))
    with monkeypatch.context() as refusing:
        refusing.setenv("FAKE_REFUSAL", "107003")
        with pytest.raises(pypto_ops.LaunchError, match=r"takes_one: .* 107003\. told to refuse"):
            takes_one(npu(8))
    takes_one(npu(8))
    assert len(log()) == 2


def test_a_warm_launch_builds_no_stream_object(monkeypatch):
    x = npu(4096, 1024)
    torch.ops.pypto.add(x, x)
    monkeypatch.delattr(torch.npu, "current_stream")
    torch.ops.pypto.add(x, x)
    takes_one(x)
    assert len(log()) == 3


@pytest.fixture
def limited():
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, cube_num=5, vector_num=9)
    return stream


def test_ops_keep_to_the_streams_limit_on_cores(limited):
    x, weight = npu(4096, 1024), npu(1024, 1024)
    for stream in (None, limited, None):
        with torch.npu.stream(stream):
            torch.ops.pypto.add(x, x)
            torch.ops.pypto.linear(x, weight)
    torch.npu.set_stream_limit(limited, vector_num=7)
    with torch.npu.stream(limited):
        torch.ops.pypto.add(x, x)
    assert [launch[0] for launch in log()] == [56, 28, 9, 5, 56, 28, 7]


def test_a_kernel_gets_fewer_blocks_only_if_it_can_tell(limited):
    @pl.jit
    def shares_out(x: pl.Tensor[[8], pl.DT_INT64]):
        with pl.section_vector():
            x[0] = pl.get_block_num()

    x = npu(8, dtype=torch.int64)
    shares_out[limited, 56](x)
    shares_out[None, 100](x)
    takes_one[limited, 9](x.float())
    with pytest.raises(pypto_ops.LaunchError, match="is 10, and the stream is limited to 9 vector"):
        takes_one[limited, 10](x.float())
    assert [launch[0] for launch in log()] == [9, 100, 9]


def test_another_chips_graph_is_left_to_torch_npu(monkeypatch):
    other = PlatformInfo("Ascend910B4", 20, 20, 40, arch="")
    monkeypatch.setattr("pypto_ops.inductor.backend.get_platform_info", lambda: other)
    x = npu(64, 64) + 1
    assert torch.equal(torch.compile(lambda x: x @ x + x, backend="pypto")(x), x * 65)
    assert not os.path.exists(os.environ["FAKE_LAUNCHES"])


def test_a_captured_upload_keeps_its_source(monkeypatch):
    sources = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: sources.append(weakref.ref(x)) or x)
    takes_a_long_array(npu(8), Long([0] * 100))
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    takes_a_long_array(npu(8), Long([1] * 100))
    assert [source() is not None for source in sources] == [False, True]


def test_cpu_tensors_are_refused():
    with pytest.raises(pypto_ops.LaunchError, match="cannot run on cpu tensors"):
        takes_one(torch.zeros(8))


def test_compile_timeout_stops_the_compiler(monkeypatch):
    @pl.jit(compile_timeout=0.2)
    def kernel(x: pl.Ptr[pl.DT_FP32]):
        with pl.section_vector():
            pl.system.bar_all()

    monkeypatch.setenv("PYPTO_BISHENG_FLAGS", "--hang")
    with pytest.raises(pypto_ops.ToolchainError, match=r"compile_timeout of 0\.2 seconds"):
        kernel(npu(8))
