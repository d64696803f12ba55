"""A target that runs the Ascend target's C++ on the host, and compares each launch with sim."""

import contextlib
import ctypes
import struct
from unittest import mock

import torch
from targets.ascend.chip.build import runtime

import pypto_ops
from pypto_ops.cli.selftest.compare import _LAST_PLACES
from pypto_ops.runtime import selection
from pypto_ops.targets.ascend import AscendTarget
from pypto_ops.targets.ascend.codegen import is_address
from pypto_ops.targets.ascend.executable import _FORMATS


class BrokenRuleError(AssertionError):
    """An intrinsic was called outside its documented limits."""


def tolerance(tensors):
    dtypes = {x.dtype for x in tensors} & _LAST_PLACES.keys()
    return max((torch.finfo(d).eps * _LAST_PLACES[d] for d in dtypes), default=0)


def assert_matches_sim(ours, sims, limit, name):
    """Floats match to within `limit` of their norm, with the same NaNs and infinities."""
    if ours.dtype not in _LAST_PLACES:
        if ours.itemsize == 1:  # PyTorch cannot copy fp4 in every layout and mode
            ours, sims = ours.view(torch.uint8), sims.view(torch.uint8)
        ours, sims = (
            x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            for x in (ours, sims)
        )
        assert torch.equal(ours, sims), f"{name}: {(ours != sims).sum()} bytes differ from sim's"
        return
    ours, sims = ours.detach().double(), sims.detach().double()
    finite = sims.isfinite()
    assert torch.allclose(ours[~finite], sims[~finite], equal_nan=True), (
        f"{name} differs where sim's is not finite"
    )
    distance, size = (ours[finite] - sims[finite]).norm(), sims[finite].norm()
    assert distance <= limit * size, f"{name} is off by {distance / size:.1e} of sim's norm"


class ChipTarget(AscendTarget):
    device_types = ("cpu",)

    def build(self, kernel, timeout):
        return ChipExecutable(self, kernel, selection.target_named("sim").build(kernel, timeout))


class ChipExecutable:
    def __init__(self, target, kernel, simulation):
        self._target, self._kernel, self._simulation = target, kernel, simulation
        self._source = target.emit(kernel)

    def launch(self, values, block_dim, stream):
        expected = _copies(values)
        self._simulation.launch(expected, block_dim, stream)
        self._run(values, block_dim)
        self._target.launches += 1
        limit = tolerance(x for x in values if isinstance(x, torch.Tensor))
        for param, ours, sims in zip(self._kernel.params, values, expected, strict=True):
            if isinstance(ours, torch.Tensor):
                assert_matches_sim(ours, sims, limit, f"{self._kernel.name}: {param.name}")

    def _run(self, values, block_dim):
        cells, memory = [], []
        for param, value in zip(self._kernel.params, values, strict=True):
            if not is_address(param):
                items = value if param.length else [value]
                cells += [struct.pack(_FORMATS[param.type], x).ljust(8, b"\0") for x in items]
                continue
            if isinstance(value, list):
                packed = struct.pack(_FORMATS[param.type] * len(value), *value)
                value = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
            memory += [] if value is None else [value.untyped_storage()]
            cells.append(struct.pack("P", 0 if value is None else value.data_ptr()))
        bounds = b"".join(struct.pack("PP", x.data_ptr(), x.data_ptr() + len(x)) for x in memory)
        cube, vector = self._target.builder.entries(self._target.edit(self._source))
        arguments = ctypes.create_string_buffer(b"".join(cells))
        if failure := runtime().launch(block_dim, cube, vector, arguments, bounds, len(memory)):
            raise BrokenRuleError(f"{self._kernel.name}: {failure.decode()}")


def _copies(values):
    """Tensors that share memory still share it."""
    storages = {}

    def copy(x):
        storage = x.untyped_storage()
        twin = storages.setdefault(storage.data_ptr(), storage.clone())
        return (
            x.new_empty(0, dtype=torch.uint8)
            .view(x.dtype)
            .set_(twin, x.storage_offset(), x.shape, x.stride())
        )

    return [copy(x) if isinstance(x, torch.Tensor) else x for x in values]


@contextlib.contextmanager
def on_chip(builder):
    """Yields the target. It counts its `launches`, and passes each source through its `edit`."""
    with mock.patch.dict(selection._TARGETS, chip=f"{__name__}:ChipTarget"):
        target = selection.target_named("chip")
        target.builder, target.edit, target.launches = builder, str, 0
        with pypto_ops.target("chip"):
            yield target
