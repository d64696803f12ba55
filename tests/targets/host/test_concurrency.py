"""Blocks on several threads, launches from several threads, and forks."""

import ast
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import threads

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.frontend.source import parse

ops = torch.ops.pypto


def multiplies_rightly(seed):
    generator = torch.Generator().manual_seed(seed)
    a, b = torch.randint(-3, 4, (2, 300, 300), generator=generator).float()
    expected = torch.from_numpy(a.numpy().astype(int) @ b.numpy().astype(int)).float()
    return ops.matmul(a, b).numpy().tobytes() == expected.numpy().tobytes()


@pl.jit()
def count_runs(runs: pl.Tensor[[pl.DYNAMIC], pl.DT_INT32]):
    with pl.section_vector():
        block = pl.get_block_idx()
        # The first blocks are slow, so that other threads come to take their neighbours.
        for _ in pl.range(20000 if block < 3 else 1):
            runs[block] = runs[block] + 1


@pytest.mark.parametrize(("count", "blocks"), [(2, 3), (2, 101), (5, 4), (5, 1000)])
def test_each_block_runs_once(count, blocks):
    runs = torch.zeros(blocks, dtype=torch.int32)
    with threads(count), pypto_ops.target("cpu"):
        count_runs[None, blocks](runs)
    assert runs.tolist() == [20000] * 3 + [1] * (blocks - 3)


def test_launches_from_several_threads():
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(multiplies_rightly, range(24)))


def test_a_launch_releases_the_gil():
    @pl.jit()
    def wait_for_python(flags: pl.Tensor[[2], pl.DT_INT32]):
        with pl.section_vector():
            flags[0] = 1
            for _ in pl.range(2_000_000_000):
                if flags[1]:
                    flags[0] = 2
                    break

    flags = torch.zeros(2, dtype=torch.int32)

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    with pypto_ops.target("cpu"):
        wait_for_python(flags)
    assert flags[0] == 2


def test_only_one_thread_parses_at_a_time(monkeypatch):
    """In Python 3.11, a parse fails if another thread starts one in the midst of it."""
    real_parse, inside, crowds = ast.parse, [], []
    has_company = threading.Event()

    def slow_parse(text):
        inside.append(text)
        crowds.append(len(inside))
        if len(inside) > 1:
            has_company.set()
        has_company.wait(0.5)  # the other thread gets in now, unless a lock stops it
        inside.pop()
        return real_parse(text)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(ast, "parse", slow_parse)
        trees = list(pool.map(parse, ["x = 1", "x = 1; y = 2"]))
    assert crowds == [1, 1]
    assert [len(tree.body) for tree in trees] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_launch_after_a_fork_in_the_midst_of_a_compile():
    @pl.jit()
    def mark(flags: pl.Tensor[[2], pl.DT_INT32]):
        with pl.section_vector():
            flags[pl.get_block_idx()] = 7

    def child():
        mark[None, 2](flags)
        assert flags.tolist() == [7, 7]

    flags = torch.zeros(2, dtype=torch.int32)
    with pypto_ops.target("cpu"):
        count_runs[None, 2](torch.zeros(2, dtype=torch.int32))  # starts OpenMP's threads
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        with mark._compiling:
            process.start()
    process.join(timeout=120)
    assert process.exitcode == 0
