"""A signal or a fault stops a launch, even an endless one."""

import contextlib
import os
import signal
import sys
import threading

import pytest
import torch

import pypto_ops
import pypto_ops.language as pl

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
