"""Channels that hand tiles between a block's cube core and its two vector cores.

A channel is a pair of cross-core flags. The producer sets "ready" when it has filled a tile, and
the consumer sets "free" when the tile may be filled again. The calls come in this order:

    UB channel (a product, from L0C)      L1 channel (an operand, from the UBs)
    both    open_ub_channel               both    open_l1_channel
    cube    send_to_ub                    vector  acquire_l1, `pl.insert`, commit_l1
    vector  wait_ub, use, release_ub      cube    wait_l1, multiply, release_l1
    both    close_ub_channel              both    close_l1_channel

Opening and closing stand outside any section, and the other calls inside their core's section. The
cube core waits for both vector cores, so one that has no rows must still make its calls.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import move_to_ub

# Each channel's "ready" flag. Its "free" flag is the next one. No other file numbers a flag.
FIRST_UB_CHANNEL = 0
SECOND_UB_CHANNEL = 2
THIRD_UB_CHANNEL = 4
L1_CHANNEL = 6

L1_CHANNEL_SLOTS = 2  # the depth of each ring that the L1 channel guards


def open_ub_channel(tile, flag, split, slots=1):
    """A channel into `tile`, which holds a vector core's `row_share` of each product.

    With two `slots`, `tile` is a ring of two, and both cores take its tiles in turn.
    On the cube core a tile needs a mutex id: without one, Huawei's compiler does not lock the
    accumulator for the `move` either.
    """
    channel = pl.make_tuple(tile=tile, flag=flag, split=split, slots=slots)
    with pl.section_vector():
        release_ub(channel)
        if slots == 2:
            release_ub(channel)
    return channel


def next_tile(channel):
    return channel.tile if channel.slots == 1 else channel.tile.next()


def acquire_ub(channel):
    pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=channel.flag + 1)


def commit_ub(channel):
    pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=channel.flag)


def send_to_ub(channel, sums, rows, cols):
    acquire_ub(channel)
    mode = pl.AccToVecMode.DualModeSplitM if channel.split else pl.AccToVecMode.SingleModeVec0
    move_to_ub(next_tile(channel), sums, rows, cols, mode)
    commit_ub(channel)


def wait_ub(channel):
    pl.system.wait_cross_core(pipe=pl.PipeType.V, event_id=channel.flag)


def release_ub(channel):
    pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=channel.flag + 1)


def close_ub_channel(channel):
    """Takes the last release, so that no flag is left set for the next kernel."""
    with pl.section_cube():
        acquire_ub(channel)
        if channel.slots == 2:
            acquire_ub(channel)


def open_l1_channel():
    """A kernel has one L1 channel. It can guard several rings, if they advance together."""
    with pl.section_cube():
        for _ in pl.range(0, L1_CHANNEL_SLOTS):
            release_l1()


def acquire_l1():
    pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=L1_CHANNEL + 1)


def commit_l1():
    pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=L1_CHANNEL)


def wait_l1():
    pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=L1_CHANNEL)


def release_l1():
    pl.system.set_cross_core(pipe=pl.PipeType.MTE1, event_id=L1_CHANNEL + 1)


def close_l1_channel():
    """Takes the last releases, so that no flag is left set for the next kernel."""
    with pl.section_vector():
        for _ in pl.range(0, L1_CHANNEL_SLOTS):
            acquire_l1()
