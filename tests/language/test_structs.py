import pytest
import torch
from support import assert_refused, poisoned

import pypto_ops
import pypto_ops.language as pl

Out = pl.Tensor[[pl.DYNAMIC], pl.DT_INT64]


def bump(record, amount):
    record.total += amount


def either(is_first):
    if is_first:
        return pl.struct("Pair", a=1, b=2.5)
    return pl.struct("Pair", a=3, b=4.5)


@pl.jit()
def records(out: Out, n: pl.DT_INT64):
    ring = pl.struct_array(3, "Task", total=10, seen=[0, 0], narrow=pl.const(0, pl.DT_INT8))
    with pl.section_vector():
        for i in pl.range(n):
            task = ring[i % 3]
            before = task.total
            bump(task, i)
            task.seen[i % 2] = before
            task.narrow = task.narrow + 100
        alias = ring[0]
        ring[2] = alias
        alias.seen = [alias.seen[1], alias.seen[0]]
        for i in pl.range(3):
            out[4 * i], out[4 * i + 1] = ring[i].total, ring[i].narrow
            out[4 * i + 2], out[4 * i + 3] = ring[i].seen
        out[12] = either(n > 5).a + 2 * either(n < 5).b
        out[13] = ring[n // 7].total


def test_structs_are_mutable_references(host_target):
    out = poisoned(14, dtype=torch.int64)
    records(out, 7)
    assert out.tolist() == [19, 44, 10, 13, 15, -56, 11, 10, 19, 44, 13, 10, 10, 15]
    with pytest.raises(pypto_ops.PyptoError, match="index 3 is outside 0 to 2"):
        records(out, 21)


@pl.jit()
def send(out: Out, signals: pl.DT_BOOL):
    message = pl.struct("Message", flag=False, big=0, share=0.0, pair=[0, 0])
    with pl.section_cube():
        message.flag, message.big, message.share, message.pair = True, -(1 << 40) - 5, 0.25, [7, 8]
        pl.ssbuf_store(message, 4)
        if signals:
            pl.system.set_cross_core(pipe=pl.PipeType.S, event_id=1)
    with pl.section_vector():
        if signals:
            pl.system.wait_cross_core(pipe=pl.PipeType.S, event_id=1)
        pl.ssbuf_load(message, 4)
        if pl.get_subblock_idx() == 1:
            out[0], out[1], out[2] = message.flag, message.big, 8 * message.share
            out[3], out[4] = message.pair


def test_a_struct_crosses_cores(host_target):
    out = poisoned(5, dtype=torch.int64)
    send(out, True)
    assert out.tolist() == [1, -(1 << 40) - 5, 2, 7, 8]


def test_a_struct_needs_a_flag_to_cross_cores():
    with pypto_ops.target("sim"), pytest.raises(pypto_ops.SanitizerError, match=r"race.*SSBUF"):
        send(poisoned(5, dtype=torch.int64), False)


def test_mistakes_are_refused():
    @pl.jit()
    def no_field():
        pl.struct("S", a=0).b = 1  # <-

    @pl.jit()
    def wrong_length():
        pl.struct("S", a=[0, 0]).a = [1, 2, 3]  # <-

    @pl.jit()
    def outside():
        pl.struct_array(2, "S", a=0)[2].a = 1  # <-

    @pl.jit()
    def immutable():
        pl.make_tuple(a=0).a = 1  # <-

    @pl.jit()
    def huge():
        pl.struct_array(1 << 20, "S", a=0)  # <-

    assert_refused(no_field, match="has no field b")
    assert_refused(wrong_length, match="takes 2 numbers")
    assert_refused(outside, match="index 2 is outside")
    assert_refused(immutable, match="only the fields of a pl.struct")
    assert_refused(huge, match="16384 numbers")
