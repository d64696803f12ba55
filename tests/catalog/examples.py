"""Kernels that between them use every op, and each path through its lowering.

Each case launches its kernel and checks the result against torch, so it runs on any target.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import poisoned, randn, whole

import pypto_ops.language as pl

F16, BF16, F32, I32 = pl.DT_FP16, pl.DT_BF16, pl.DT_FP32, pl.DT_INT32
Space, Pipe, Split = pl.MemorySpace, pl.PipeType, pl.AccToVecMode
ANY = pl.DYNAMIC


def ring(shape, dtype, address, ids, space=Space.Vec, layout=None, compact=None):
    kind = pl.TileType(
        shape=shape, dtype=dtype, target_memory=space, layout=layout, compact=compact
    )
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=ids)


def one(shape, dtype, address, mutex, space=Space.Vec, layout=None, compact=None):
    return ring(shape, dtype, address, [mutex], space, layout, compact).current()


def loaded(tile, tensor, shape, offsets):
    pl.set_validshape(tile, shape)
    pl.load(tile, tensor, offsets)
    return tile


def put(out, index, tile):
    pl.store(out, tile, [index, 0, 0])
    return index + 1


def unary(out, t, a):
    pl.abs(t, a)
    i = put(out, 0, t)
    pl.log(t, t)
    i = put(out, i, t)
    pl.exp(t, a)
    pl.sqrt(t, t)
    i = put(out, i, t)
    pl.rsqrt(t, t)
    i = put(out, i, t)
    pl.recip(t, a)
    pl.neg(t, t)
    pl.relu(t, t)
    return put(out, i, t)


def binary(out, i, t, a, b):
    pl.add(t, a, b)
    pl.mul(t, t, b)
    pl.sub(t, t, b)
    pl.div(t, t, b)
    i = put(out, i, t)
    pl.maximum(t, a, b)
    i = put(out, i, t)
    pl.minimum(t, a, b)
    return put(out, i, t)


def choose(out, i, t, mask, a, b, scratch):
    pl.select(t, mask, a, b, scratch)
    return put(out, i, t)


def comparisons(out, i, t, a, b, other):
    mask, scratch = one([16, 32], pl.DT_UINT8, 0x8000, 8), one([16, 64], F32, 0x9000, 9)
    pl.eq(mask, a, b)
    i = choose(out, i, t, mask, a, other, scratch)
    pl.ne(mask, a, b)
    i = choose(out, i, t, mask, a, other, scratch)
    pl.lt(mask, a, b)
    i = choose(out, i, t, mask, a, other, scratch)
    pl.le(mask, a, b)
    i = choose(out, i, t, mask, a, other, scratch)
    pl.gt(mask, a, b)
    i = choose(out, i, t, mask, a, other, scratch)
    pl.ge(mask, a, b)
    return choose(out, i, t, mask, a, other, scratch)


@pl.jit
def elementwise(
    x: pl.Tensor[[ANY, ANY], F32],
    y: pl.Tensor[[ANY, ANY], F32],
    out: pl.Tensor[[24, ANY, ANY], F32],
    s: F32,
):
    with pl.section_vector():
        # The sources keep a larger valid shape, and one has another height.
        a = loaded(one([32, 64], F32, 0, 0), x, x.shape, [0, 0])
        b = loaded(one([16, 64], F32, 0x2000, 1), y, x.shape, [0, 0])
        t = one([16, 64], F32, 0x3000, 2)
        pl.set_validshape(t, [out.shape[1], out.shape[2]])
        i = binary(out, unary(out, t, a), t, a, b)
        i = binary(out, i, t, a, s)
        i = comparisons(out, i, t, a, b, b)
        i = comparisons(out, i, t, a, s, 7)
        pl.expands(t, i)
        put(out, i, t)


def check_elementwise():
    x, y = (torch.randint(1, 5, (2, 13, 50)) * torch.randn(2, 13, 50).sign() / 2).unbind()
    out = poisoned(24, 11, 45)
    elementwise(x, y, out, 0.5)
    a, b, s = x[:11, :45], y[:11, :45], torch.tensor(0.5)
    expected = [a.abs(), a.abs().log(), a.exp().sqrt(), a.exp().sqrt().rsqrt(), (-1 / a).relu()]
    for c in (b, s):
        expected += [((a + c) * c - c) / c, a.maximum(c), a.minimum(c)]
    for c, other in ((b, b), (s, 7)):
        expected += [a.where(m, other) for m in (a == c, a != c, a < c, a <= c, a > c, a >= c)]
    torch.testing.assert_close(out, torch.stack([*expected, torch.full_like(a, 23)]))


@pl.jit
def along_axes(
    x: pl.Tensor[[ANY, ANY], F32],
    out: pl.Tensor[[4, ANY, ANY], F32],
    sums: pl.Tensor[[ANY, 1], F32],
):
    with pl.section_vector():
        a = loaded(one([16, 64], F32, 0, 0), x, x.shape, [0, 0])
        t, scratch = one([16, 64], F32, 0x1000, 1), one([16, 64], F32, 0x2000, 2)
        row, col = one([16, 1], F32, 0x3000, 3), one([1, 64], F32, 0x4000, 4)
        pl.set_validshape(t, x.shape)
        pl.row_max(row, a, scratch)
        pl.row_expand_sub(t, a, row)
        pl.row_expand_mul(t, t, row)
        pl.row_expand_min(t, t, row)
        put(out, 0, t)
        pl.row_min(row, a, scratch)
        pl.row_expand_add(t, a, row)
        pl.row_expand_div(t, t, row)
        pl.row_expand_max(t, t, row)
        put(out, 1, t)
        pl.col_max(col, a, scratch)
        pl.col_expand_sub(t, a, col)
        pl.col_expand_mul(t, t, col)
        pl.col_expand_min(t, t, col)
        put(out, 2, t)
        pl.col_min(col, a, scratch)
        pl.col_expand_div(t, a, col)
        pl.col_expand_max(t, t, col)
        pl.col_sum(col, a, scratch)
        pl.col_expand_add(t, t, col)
        put(out, 3, t)
        pl.row_sum(row, a, scratch)
        pl.set_validshape(row, [x.shape[0], 1])
        pl.mul(row, row, 2.0)
        pl.exp(row, row)
        pl.store(sums, row, [0, 0])


def check_along_axes():
    x, out, sums = randn(13, 50) / 4, poisoned(4, 13, 50), poisoned(13, 1)
    along_axes(x, out, sums)
    (low, high), (bottom, top) = x.aminmax(dim=1, keepdim=True), x.aminmax(dim=0)
    expected = [
        ((x - high) * high).minimum(high),
        ((x + low) / low).maximum(low),
        ((x - top) * top).minimum(top),
        (x / bottom).maximum(bottom) + x.sum(0),
    ]
    torch.testing.assert_close(out, torch.stack(expected))
    torch.testing.assert_close(sums, (2 * x.sum(1, keepdim=True)).exp(), rtol=1e-5, atol=0)


@pl.jit
def rearranged(
    x: pl.Tensor[[16, 32], F32],
    turned: pl.Tensor[[32, 16], F32],
    narrow: pl.Tensor[[4, 16], F16],
    small: pl.Tensor[[4, 16], pl.DT_INT16],
    counts: pl.Tensor[[20], I32],
    whole: pl.Tensor[[4, 16], F32],
):
    with pl.section_vector():
        a = loaded(one([16, 32], F32, 0, 0), x, [16, 32], [0, 0])
        part, flipped = one([4, 16], F32, 0x1000, 1), one([32, 16], F32, 0x2000, 2)
        pl.move(part, a, [2, 3])
        pl.move(a, part, [10, 8])
        corner = a[0:3, 8:13]
        pl.expands(corner, 9)
        pl.transpose(flipped, a)
        pl.store(turned, flipped, [0, 0])
        halves, shorts = one([4, 16], F16, 0x3000, 3), one([4, 16], pl.DT_INT16, 0x4000, 4)
        pl.mul(part, part, 65536.0)
        pl.cast(halves, part, mode=pl.RoundMode.CAST_RINT)
        pl.cast(shorts, part, mode=pl.RoundMode.CAST_FLOOR)
        pl.store(narrow, halves, [0, 0])
        pl.store(small, shorts, [0, 0])
        pl.cast(part, part, mode=pl.RoundMode.CAST_CEIL)
        pl.store(whole, part, [0, 0])
        index = one([1, 32], I32, 0x5000, 5)
        pl.set_validshape(index, [1, 20])
        pl.fill_index(index, 5)
        pl.store(counts, index, [0], atomic=pl.AtomicType.AtomicAdd)


def check_rearranged():
    x, counts = randn(16, 32), torch.full((20,), 100, dtype=torch.int32)
    turned, narrow = poisoned(32, 16), poisoned(4, 16, dtype=torch.float16)
    small = poisoned(4, 16, dtype=torch.int16)
    rearranged(x, turned, narrow, small, counts, whole := poisoned(4, 16))
    part = x[2:6, 3:19] * 65536
    x[10:14, 8:24] = x[2:6, 3:19]
    x[:3, 8:13] = 9
    assert torch.equal(turned, x.T)
    assert narrow.isinf().any() and torch.equal(narrow, part.half())
    assert torch.equal(small, part.floor().clamp(-32768, 32767).short())
    assert torch.equal(whole, part.ceil())
    assert counts.tolist() == list(range(105, 125))


@dataclass
class Table:
    count: int
    steps: "int[3]"
    gains: "float[2]"


@pl.jit(auto_mutex=False)
def by_hand(
    x: pl.Tensor[[1, 16], BF16],
    absent: pl.Ptr[F32],
    out: pl.Ptr[BF16],
    u: pl.DT_UINT32,
    table: Table,
):
    with pl.section_vector():
        tile = one([1, 16], BF16, 0, 0)
        pl.system.mutex_lock(pipe=Pipe.MTE2, mutex_id=3)
        pl.load(tile, x, [0, 0])
        pl.system.mutex_unlock(pipe=Pipe.MTE2, mutex_id=3)
        pl.system.bar_mte2()
        pl.system.sync_src(set_pipe=Pipe.MTE2, wait_pipe=Pipe.S, event_id=table.count)
        pl.system.sync_dst(set_pipe=Pipe.MTE2, wait_pipe=Pipe.S, event_id=table.count)
        for i in pl.range(0, table.count):
            tile[0, table.steps[i]] = tile[0, i] * table.gains[i % 2] + x[0, 15] + u
        pl.system.bar_all()
        pl.store(pl.make_tensor(out + 1, [1, 16]), tile, [0, 0])
        pl.system.bar_mte3()
        if absent is None:
            first = pl.make_tensor(out, [1])
            first[0] = 1.005


def check_by_hand():
    x, out = randn(1, 16, dtype=torch.bfloat16), poisoned(17, dtype=torch.bfloat16)
    by_hand(x, None, out, 3, Table(3, [9, 5, 7], [2.0, -4.0]))
    expected = x[0].float()
    expected[[9, 5, 7]] = expected[:3] * torch.tensor([2, -4, 2]) + expected[15] + 3
    assert torch.equal(out, torch.cat([torch.tensor([1.005]), expected]).bfloat16())


def operands(a_l1, b_l1, rows):
    left = one([32, 32], F16, 0, 10, Space.Left, None, 1)
    right = one([32, 64], F16, 0, 11, Space.Right)
    pl.set_validshape(left, [rows, 32])
    pl.move(left, a_l1)
    pl.move(right, b_l1)
    return left, right


@pl.jit
def on_the_cube(
    a: pl.Tensor[[32, ANY], F16],
    b: pl.Tensor[[48, 80], F16, pl.NZ],
    bias: pl.Tensor[[1, 64], F16],
    out: pl.Tensor[[ANY, 64], F16],
):
    with pl.section_cube():
        rows = out.shape[0]
        a_l1 = one([32, 32], F16, 0, 0, Space.Mat)
        pl.set_validshape(a_l1, [rows, 32])
        pl.load(a_l1, a, [0, 0], order=[1, 0])
        b_l1 = loaded(one([32, 64], F16, 0x1000, 1, Space.Mat), b, [32, 64], [16, 16])
        table = one([1, 64], F32, 0, 3, Space.Bias)
        pl.move(table, loaded(one([1, 64], F16, 0x2000, 2, Space.Mat), bias, [1, 64], [0, 0]))
        left, right = operands(a_l1, b_l1, rows)
        pl.system.bar_mte1()
        sums = one([32, 64], F32, 0, 4, Space.Acc, None, 1)
        pl.set_validshape(sums, [rows, 64])
        pl.matmul(sums, left, right, table, phase=pl.AccPhase.Partial)
        pl.system.bar_m()
        pl.matmul_acc(sums, sums, left, right, phase=pl.AccPhase.Final)
        pl.store(out, sums, [0, 0], relu_pre_mode=pl.ReluPreMode.NormalRelu, phase=pl.STPhase.Final)
        pl.system.bar_fix()


def small_integers(*shape):
    return whole(*shape, dtype=torch.float16)


def check_on_the_cube():
    a, b, bias = small_integers(32, 13), small_integers(48, 80), small_integers(1, 64)
    out = poisoned(13, 64, dtype=torch.float16)
    on_the_cube(a, b.view(48, 5, 16).transpose(0, 1).reshape(48, 80), bias, out)
    assert torch.equal(out, (2 * a.T @ b[16:, 16:] + bias).relu())


def hand_over(pipe, event):
    pl.system.set_cross_core(pipe=pipe, event_id=event)


def take_over(pipe, event):
    pl.system.wait_cross_core(pipe=pipe, event_id=event)


@pl.jit
def there_and_back(
    a: pl.Tensor[[ANY, 32], F16], b: pl.Tensor[[32, 64], F16], out: pl.Tensor[[2, ANY, 64], F32]
):
    """The vector cores each send the cube 16 rows of `a`, and get the product back twice."""
    rows = a.shape[0]
    a_l1 = one([32, 32], F16, 0, 0, Space.Mat)
    by_rows, by_cols = one([16, 64], F32, 0x4000, 5), one([32, 32], F32, 0x6000, 6)
    with pl.section_vector():
        me = pl.get_subblock_idx()
        share = [pl.min(16, rows - 16 * me), 32]
        fractals = one([32, 32], F16, 0x1000, 1, Space.Vec, pl.NZ)
        pl.set_validshape(fractals, share)
        pl.move(fractals, loaded(one([32, 32], F16, 0, 2), a, share, [16 * me, 0]))
        pl.insert(a_l1, fractals, [16 * me, 0])
        hand_over(Pipe.MTE3, 0)
        take_over(Pipe.MTE3, 1)
        half = (rows + 1) // 2
        pl.set_validshape(by_rows, [pl.min(half, rows - half * me), 64])
        pl.store(out, by_rows, [0, half * me, 0])
        between = pl.CrossCoreSyncMode.INTER_SUBBLOCK
        pl.system.set_cross_core(pipe=Pipe.MTE3, event_id=2, sync_mode=between)
        pl.system.wait_cross_core(pipe=Pipe.MTE3, event_id=2, sync_mode=between)
        pl.set_validshape(by_cols, [rows, 32])
        pl.store(out, by_cols, [1, 0, 32 * me])
    with pl.section_cube():
        b_l1 = loaded(one([32, 64], F16, 0x1000, 1, Space.Mat), b, [32, 64], [0, 0])
        take_over(Pipe.MTE1, 0)
        left, right = operands(a_l1, b_l1, rows)
        sums = one([32, 64], F32, 0, 4, Space.Acc, None, 1)
        pl.set_validshape(sums, [rows, 64])
        pl.matmul(sums, left, right)
        pl.move(by_rows, sums, acc_to_vec_mode=Split.DualModeSplitM)
        pl.move(by_cols, sums, acc_to_vec_mode=Split.DualModeSplitN)
        hand_over(Pipe.FIX, 1)


def check_there_and_back():
    a, b, out = small_integers(27, 32), small_integers(32, 64), poisoned(2, 27, 64)
    there_and_back(a, b, out)
    assert torch.equal(out, (a @ b).float().expand(2, -1, -1))


@pl.jit
def extracted(
    a: pl.Tensor[[32, 32], F16], b: pl.Tensor[[32, 64], F16], out: pl.Tensor[[16, 16], F32]
):
    part = one([16, 16], F32, 0, 0)
    unicast = pl.CrossCoreSyncMode.UNICAST_BLOCK
    with pl.section_cube():
        a_l1 = loaded(one([32, 32], F16, 0, 1, Space.Mat), a, [32, 32], [0, 0])
        b_l1 = loaded(one([32, 64], F16, 0x1000, 2, Space.Mat), b, [32, 64], [0, 0])
        left, right = operands(a_l1, b_l1, 32)
        sums = one([32, 64], F32, 0, 4, Space.Acc)
        pl.matmul(sums, left, right)
        pl.move(part, sums, [16, 32], acc_to_vec_mode=Split.SingleModeVec1)
        pl.system.set_cross_core(pipe=Pipe.FIX, event_id=16, sync_mode=unicast)
    with pl.section_vector():
        if pl.get_subblock_idx() == 1:
            pl.system.wait_cross_core(pipe=Pipe.MTE3, event_id=0, sync_mode=unicast)
            pl.store(out, part, [0, 0])


def check_extracted():
    a, b, out = small_integers(32, 32), small_integers(32, 64), poisoned(16, 16)
    extracted(a, b, out)
    assert torch.equal(out, (a @ b).float()[16:, 32:48])


@pl.jit
def shared_ids(x: pl.Tensor[[4, 64], F32], out: pl.Tensor[[4, 64], F32]):
    """On some trips the operands of the add have an id in common, and on some they are one tile."""
    with pl.section_vector():
        halves = ring([1, 64], F32, 0, [0, 1])
        both = ring([1, 64], F32, 0x1000, [[1, 2]]).current()
        for i in pl.range(0, 4):
            tile = halves.next()
            pl.load(tile, x, [i, 0])
            other = halves[0]
            pl.add(both, tile, other)
            pl.store(out, both, [i, 0])


def check_shared_ids():
    x, out = randn(4, 64), poisoned(4, 64)
    shared_ids(x, out)
    assert torch.equal(out, x + x[[0, 0, 2, 2]])


def padded(shape, address, mutex, pad):
    kind = pl.TileType(shape=shape, dtype=F32, pad=pad)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex]).current()


@pl.jit
def between_blocks(
    x: pl.Tensor[[3, 2, 5], F32], mail: pl.Tensor[[3, 4, 16], F32], out: pl.Tensor[[3, 4, 16], F32]
):
    """Each block pads its part of `x`, and then pads less of its neighbour's result again."""
    with pl.section_vector():
        me = pl.get_block_idx()
        large = padded([4, 16], 0x1000, 1, pl.TilePad.min)
        part = loaded(one([2, 8], F32, 0, 0), x, [2, 5], [me, 0, 0])
        pl.fillpad(large, part, mode=pl.FillPadMode.EXPAND)
        put(mail, me, large)
        pl.system.sync_all()
        again = loaded(
            padded([4, 16], 0x2000, 2, pl.TilePad.zero), mail, [3, 7], [(me + 1) % 3, 0, 0]
        )
        pl.fillpad(again, again, mode=pl.FillPadMode.INPLACE)
        pl.set_validshape(again, [4, 16])
        everyone = pl.CrossCoreSyncMode.INTER_BLOCK
        pl.system.set_cross_core(pipe=Pipe.MTE2, event_id=0, sync_mode=everyone)
        pl.system.wait_cross_core(pipe=Pipe.MTE3, event_id=0, sync_mode=everyone)
        put(out, me, again)


def check_between_blocks():
    x, mail, out = randn(3, 2, 5), poisoned(3, 4, 16), poisoned(3, 4, 16)
    between_blocks[None, 3](x, mail, out)
    assert torch.equal(mail, F.pad(x, (0, 11, 0, 2), value=-torch.inf))
    assert torch.equal(out, F.pad(mail.roll(-1, 0)[:, :3, :7], (0, 9, 0, 1)))
