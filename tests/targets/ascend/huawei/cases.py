"""Huawei's own front end, generator and launcher, with a fake bisheng, on the stand-in device."""

import ctypes
import os
import random
import re
import sys
from pathlib import Path

import pypto_pro.language as pl  # before the stand-in puts our alias first
import pytest
import torch
from support import FLOATS, assert_matches_eager, to_double
from targets.ascend import graphs
from targets.ascend.chip.conftest import builder  # noqa: F401
from targets.ascend.huawei.board import Board

import pypto_ops
from pypto_ops import standin
from pypto_ops.cli.prebuild.samples import OPS, samples_of
from pypto_ops.cli.selftest.compare import problems

huaweis_pypto = sys.modules["pypto"]
standin.install()
sys.modules["pypto"] = huaweis_pypto
torch.npu.Stream._as_parameter_ = property(lambda stream: ctypes.c_void_p(stream.npu_stream))

SELFTEST_CALLS = [x for op in OPS for x in random.Random(0).sample(samples_of(op), 8)]


@pytest.fixture(scope="session", autouse=True)
def cann(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("builds"))  # Huawei's compiler writes to ./build
        patch.setenv("PATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("ASCEND_HOME_PATH", os.getcwd())
        patch.setenv("ASCEND_TOOLKIT_HOME", os.getcwd())
        patch.setenv("PYPTOPRO_JIT_ARCH", "a5")
        patch.setenv("PYPTO_ASCEND_COMPILER", "huawei")
        yield


@pytest.fixture
def board(builder, monkeypatch, poisoned_allocations):  # noqa: F811
    return Board(builder, monkeypatch)


@pytest.mark.parametrize("sample", SELFTEST_CALLS, ids=str)
def test_the_selftests_calls(board, sample):
    (problem,) = problems([sample])
    assert not problem, f"{sample}: {problem}"
    assert board.launches


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("graph", graphs.GRAPHS)
def test_generated_kernels(board, graph, dtype):
    args = graphs.inputs(dtype)
    torch.compiler.reset()
    with pypto_ops.target("ascend"):
        result = torch.compile(graph, backend="pypto", dynamic=False)(*(x.to("npu") for x in args))
    assert_matches_eager(result.cpu(), graph(*args), graph(*map(to_double, args)))
    assert board.launches
