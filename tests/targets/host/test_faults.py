"""What a process can do to a launch: signals, threads, forks and awkward paths."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import poisoned, threads

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.frontend.source import parse

ops = torch.ops.pypto
Flags = pl.Tensor[[2], pl.DT_INT32]


@pl.jit()
def endless(flags: Flags, block: pl.DT_INT64):
    with pl.section_vector():
        if pl.get_block_idx() == block:
            flags[0] = 1
            while block >= 0:
                pass


@contextlib.contextmanager
def signal_once_started(flags, number, handler):
    """Even SIGINT needs `handler`: a shell's background jobs start with it ignored."""

    def send():
        while not flags[0]:
            pass
        os.kill(os.getpid(), number)

    sender = threading.Thread(target=send, daemon=True)
    before = signal.signal(number, handler)
    try:
        sender.start()
        yield
        sender.join()
    finally:
        signal.signal(number, before)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(("blocks", "block"), [(1, 0), (2, 0), (2, 1), (100, 99)])
def test_ctrl_c_stops_an_endless_kernel(blocks, block):
    flags = torch.zeros(2, dtype=torch.int32)
    with (
        signal_once_started(flags, signal.SIGINT, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt),
    ):
        endless[None, blocks](flags, block)
    endless[None, blocks](flags, -1)


def test_a_signal_handler_cannot_launch_in_the_midst_of_a_launch():
    flags = torch.zeros(2, dtype=torch.int32)
    with (
        signal_once_started(flags, signal.SIGUSR1, lambda *_: endless(flags, -1)),
        pytest.raises(pypto_ops.LaunchError, match="a signal handler cannot launch"),
    ):
        endless(flags, 0)


def test_a_failing_print_stops_an_endless_kernel(monkeypatch):
    @pl.jit()
    def chatter(flags: Flags):
        with pl.section_vector():
            while True:
                pl.printf("again")

    with open(os.devnull) as read_only:
        monkeypatch.setattr(sys, "stdout", read_only)
        with pytest.raises(OSError, match="not writable"):
            chatter(torch.zeros(2, dtype=torch.int32))


def test_a_fault_in_one_block_stops_the_later_ones():
    @pl.jit()
    def kernel(flags: Flags):
        with pl.section_vector():
            while pl.get_block_idx() > 0:
                pass
            pl.trap()

    with pypto_ops.target("cpu"), pytest.raises(pypto_ops.LaunchError, match="trap"):
        kernel[None, 2](torch.zeros(2, dtype=torch.int32))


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


def test_sources_can_be_parsed_by_several_threads_at_once():
    def switch_threads(*_):
        time.sleep(1e-3)

    # A collection in the midst of a parse is what lets another thread in.
    gc.callbacks.append(switch_threads)
    try:
        with ThreadPoolExecutor(4) as pool:
            trees = list(pool.map(parse, ["x = f(1)\n" * 500] * 16))
    finally:
        gc.callbacks.remove(switch_threads)
    assert {len(tree.body) for tree in trees} == {500}


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_launch_after_a_fork_in_the_midst_of_a_compile():
    @pl.jit()
    def mark(flags: Flags):
        with pl.section_vector():
            flags[pl.get_block_idx()] = 7

    def child():
        mark[None, 2](flags)
        assert flags.tolist() == [7, 7]

    flags = torch.zeros(2, dtype=torch.int32)
    with pypto_ops.target("cpu"):
        endless[None, 2](flags, -1)  # starts OpenMP's threads
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        with mark._compiling:
            process.start()
    process.join(timeout=120)
    assert process.exitcode == 0


@pytest.mark.slow
def test_a_cache_path_with_spaces_quotes_and_accents(tmp_path, monkeypatch):
    @pl.jit()
    def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
        with pl.section_vector():
            out[0] = 3

    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / 'l\'été "缓存" [1], $HOME'))
    kernel(out := poisoned(1))
    assert out.item() == 3


@pytest.mark.slow
def test_a_result_of_more_than_two_billion_elements():
    row = torch.arange(2**16).remainder(97).bfloat16()
    with pypto_ops.target("cpu"):
        out = ops.add(row, row.expand(2**15 + 1, -1))
    assert out.numel() > 2**31
    assert all(torch.equal(part, (2 * row).expand_as(part)) for part in out.split(1024))
