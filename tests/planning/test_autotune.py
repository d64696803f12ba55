"""Choices are judged by the simulator's estimate, or by a stub clock. Nothing here is timed."""

import timeit

import pytest
import torch
from support import randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.runtime.tilingkey import TilingKeyField
from pypto_ops.targets import tuning as module


class Key:
    Rows = TilingKeyField(bits=2, values=[1, 32, 4096])


@pl.jit(tiling_key=Key)
def double(x: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32]):
    ring = pl.make_tile_group(type=pl.TileType([Rows, 64], pl.DT_FP32), addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        for row in pl.range(0, x.shape[0], Rows):
            tile = ring.next()
            pl.load(tile, x, [row, 0])
            pl.add(tile, tile, tile)
            pl.store(x, tile, [row, 0])


def launch(key, x):
    double[None, 1, key](x)
    return key["Rows"]


def tuned(*rows):
    return pypto_ops.autotune([{"Rows": count} for count in rows])(launch)


@pytest.fixture(autouse=True)
def choices(monkeypatch):
    stored = {}
    monkeypatch.setattr(module, "_chosen", {})
    monkeypatch.setattr(module, "store_choice", stored.__setitem__)
    monkeypatch.setattr(module, "stored_choice", lambda name: stored.get(name, -1))
    return stored


def test_sim_chooses_by_its_estimate_and_trials_leave_the_tensors_alone():
    x = randn(64, 64)
    expected = 2 * x
    with pypto_ops.target("sim"):
        assert tuned(4096, 1, 32)(x) == 32
    assert torch.equal(x, expected)


def test_a_choice_is_stored_for_each_shape(monkeypatch, choices):
    times = iter([[2.0], [1.0], [1.0], [2.0]])
    monkeypatch.setattr(timeit, "repeat", lambda *args, **kwargs: next(times))
    with pypto_ops.target("cpu"):
        for _ in range(2):
            module._chosen.clear()  # as in a new process
            assert [tuned(1, 32)(randn(rows, 64)) for rows in (32, 64)] == [32, 1]
    assert len(choices) == 2


def test_a_key_that_leaves_its_bounds_is_passed_over():
    with pypto_ops.target("cpu"):
        assert tuned(32, 1)(randn(5, 64)) == 1


def test_with_no_usable_key_the_first_error_is_raised():
    with pytest.raises(pypto_ops.CompileError, match="UB"):
        tuned(4096, 7)(randn(64, 64))


def test_keys_are_checked():
    with pytest.raises(pypto_ops.LaunchError, match="one or more dicts"):
        pypto_ops.autotune([])
