"""Takes the place of the CUDA driver, under Triton's own compiler and launch code.

Kernels are really compiled for sm_90a, but a launch is only recorded. So this shows what a GPU
would be given, and nothing of what it would compute.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pypto_ops.runtime import selection
from pypto_ops.targets import tuning
from pypto_ops.targets.triton import executable, timing

DEVICE = torch.device("cuda", 0)
H100_SHARED_BYTES = 227 * 1024


@dataclass
class Launch:
    binary: object
    blocks: int
    stream: int
    args: dict

    @property
    def name(self):
        return self.binary.name.removesuffix("_kernel")

    @property
    def warps(self):
        return self.binary.metadata.num_warps

    @property
    def stages(self):
        return self.binary.metadata.num_stages


@functools.cache
def resources(cubin):
    """For each thread: its registers, and the words that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(usage["REG"]), (int(usage["STACK"]) + int(usage["LOCAL"])) // 4


def disassembled(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True)


class Stream:
    def __init__(self, handle, device=DEVICE):
        self.handle, self.device = handle, device


class MockGpu:
    """CPU tensors count as its own. Each launch advances its clock by `cost(launch)`."""

    def __init__(self, monkeypatch):
        self.launches, self.cost, self.clock = [], lambda launch: 1.0, 0.0
        self.stream, self.is_capturing = Stream(0), False
        self.shared_bytes = H100_SHARED_BYTES
        self.utils, self._binaries = self, {}
        cuda = {
            "Stream": Stream,
            "stream": self._on_stream,
            "Event": lambda enable_timing: _Event(self),
            "device": lambda device: contextlib.nullcontext(),
            "current_device": self.get_current_device,
            "get_device_capability": lambda device: (9, 0),
            "get_device_name": lambda device: "a mock",
            "is_current_stream_capturing": lambda: self.is_capturing,
            "_sleep": lambda cycles: None,
        }
        for name, value in cuda.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(triton.runtime.driver, "_active", self)
        monkeypatch.setattr(executable, "device_of", lambda tensors: DEVICE)
        fastest = timing.fastest
        monkeypatch.setattr(timing, "fastest", lambda *args: fastest(*args[:-1], DEVICE))
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(executable, "_load", functools.cache(executable._load.__wrapped__))
        # Nothing that holds one of its binaries may outlive it, or come from before it.
        target = type(selection.target_named("triton"))()
        monkeypatch.setattr(selection, "target_named", lambda name: target)
        monkeypatch.setattr(selection, "_remembered", lambda *key: target)
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", self._note_binary)
        monkeypatch.setenv("PYPTO_TARGET", "triton")

    def _note_binary(self, *, key, fn, **_):
        binary = fn.jit_function.device_caches[0][0][key]
        self._binaries[id(binary.metadata)] = binary

    @contextlib.contextmanager
    def _on_stream(self, stream):
        outer, self.stream = self.stream, stream
        yield
        self.stream = outer

    # What Triton asks of a driver

    def get_current_device(self):
        return DEVICE.index

    def get_current_stream(self, device):
        return self.stream.handle

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_bytes}

    def load_binary(self, name, cubin, shared, device):
        return SimpleNamespace(), None, *resources(cubin), 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *args):
            args = dict(zip(source.signature, args, strict=True))
            _check_specialization(source, args)
            self.launches.append(Launch(self._binaries[id(metadata)], x * y * z, stream, args))
            self.clock += self.cost(self.launches[-1])

        return launch


def _check_specialization(source, args):
    """All that the binary assumes about its arguments must hold."""
    for position, (name, arg) in enumerate(args.items()):
        kind = source.signature[name]
        if kind == "constexpr":
            assert arg == source.constants[position,], name
        elif not kind.startswith("*"):
            assert type(arg) is (float if kind == "fp32" else int), name
            assert kind != "i32" or -(2**31) <= arg < 2**31, name
        if source.attrs.get((position,)):
            assert (arg.data_ptr() if kind.startswith("*") else arg) % 16 == 0, name


class _Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        assert not self.gpu.is_capturing
        self.time = self.gpu.clock

    def synchronize(self):
        assert not self.gpu.is_capturing

    def elapsed_time(self, end):
        return end.time - self.time
