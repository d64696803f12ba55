"""Helpers that tests share."""

import contextlib
import importlib.util
import re
import sys

import pytest
import torch

import pypto_ops
import pypto_ops.language as pl

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def whole(*shape, dtype=torch.float32):
    """Small integers, whose products sum exactly in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def tile(slot, shape=(32, 32), dtype=pl.DT_FP32, space=pl.MemorySpace.Vec, addr=None, **options):
    """For use inside a kernel: a tile with mutex `slot`, by default at `slot` times 4 KiB."""
    kind = pl.TileType(shape, dtype, space, **options)
    address = slot * 0x1000 if addr is None else addr
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[slot]).current()


def poisoned(*shape, dtype=torch.float32):
    """An output in which an element that a kernel skips cannot pass for right."""
    return torch.full(shape, float("nan") if dtype.is_floating_point else 111, dtype=dtype)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def to_double(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    is_float = is_float and value.dtype is not torch.float4_e2m1fn_x2  # which PyTorch cannot cast
    return value.detach().double().requires_grad_(value.requires_grad) if is_float else value


def assert_matches_eager(ours, eager, exact):
    """No more than twice as far from the fp64 result as eager is.

    Over a handful of elements eager can be exact by luck, so there a distance of one unit in the
    last place also passes. Integers and quantized values must be eager's, bit for bit.
    """
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    if not ours.is_floating_point():
        torch.testing.assert_close(ours.cpu(), eager.cpu(), rtol=0, atol=0)
        return
    ours, eager, exact = (x.detach().cpu() for x in (ours, eager, exact))
    if ours.itemsize == 1:
        assert torch.equal(ours.view(torch.uint8), eager.view(torch.uint8))
        return
    error, eager_error = ((x.double() - exact).norm() for x in (ours, eager))
    last_place = torch.finfo(ours.dtype).eps * exact.norm() if ours.numel() < 64 else 0
    assert error <= max(2 * eager_error, last_place), (error, eager_error)


def check_op(op, reference, *args, **kwargs):
    """Compares `op` with `reference`, which is also run in fp64."""
    exact = reference(*map(to_double, args), **{k: to_double(v) for k, v in kwargs.items()})
    assert_matches_eager(op(*args, **kwargs), reference(*args, **kwargs), exact)


def assert_refused(kernel, *args, match):
    """The kernel fails to compile, at the line that ends in `# <-`."""
    with pytest.raises(pypto_ops.CompileError) as caught:
        pypto_ops.emit(kernel, *args, target="ir")
    assert re.search(match, caught.value.rule), caught.value
    assert caught.value.location.text.endswith("# <-"), caught.value
    return caught.value


def load_module(path, source):
    """Imports source text from a file, as a kernel's source must be readable."""
    path.write_bytes(source.encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def slow(*values):
    """A case of a parametrized test that only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
