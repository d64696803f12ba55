"""The example kernels on the host, in more dtypes, and the mistakes that only a run can show."""

import inspect

import catalog
import pytest
import torch
from catalog import cube_examples, vector_examples
from catalog.examples import F16, F32, I32, loaded, one
from support import poisoned

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.language import composites


@pytest.mark.parametrize("check", catalog.CHECKS)
def test_examples(check):
    """On `cpu`. targets/ascend/test_codegen.py runs them on `sim`."""
    check()


def test_every_op_that_stands_for_others_has_an_example():
    """targets/ascend/test_codegen.py asks the same of the ops in the table."""
    text = inspect.getsource(vector_examples)
    public = inspect.getmembers(composites, lambda x: hasattr(x, "is_intrinsic"))
    assert [name for name, _ in public if f"pl.{name}(" not in text] == []


@pytest.mark.parametrize("dtype", [pl.DT_INT8, pl.DT_UINT8, pl.DT_INT32])
def test_bits(dtype):
    vector_examples.check_bits(dtype)


def test_hf8_product(host_target):
    cube_examples.check_small_floats(pl.DT_HF8, pl.DT_HF8)


def test_row_sums_of_int64():
    @pl.jit
    def kernel(x: pl.Tensor[[3, 7], pl.DT_INT64], out: pl.Tensor[[3, 1], pl.DT_INT64]):
        with pl.section_vector():
            a = loaded(one([4, 8], pl.DT_INT64, 0, 0), x, [3, 7], [0, 0])
            sums = one([4, 1], pl.DT_INT64, 0x1000, 1)
            pl.set_validshape(sums, [3, 1])
            pl.sum(sums, a, one([4, 8], pl.DT_INT64, 0x2000, 2))
            pl.store(out, sums, [0, 0])

    x, out = torch.randint(-(2**59), 2**59, (3, 7)), poisoned(3, 1, dtype=torch.int64)
    kernel(x, out)
    assert torch.equal(out, x.sum(1, keepdim=True))


def test_a_move_into_the_other_fractal_order_transposes(host_target):
    @pl.jit
    def kernel(
        a: pl.Tensor[[64, 32], F16], b: pl.Tensor[[64, 32], F16], out: pl.Tensor[[32, 32], F32]
    ):
        a_l1 = one([32, 64], F16, 0, 0, pl.MemorySpace.Mat, pl.ZN)
        with pl.section_vector():
            if pl.get_subblock_idx() == 0:
                fractals = one([64, 32], F16, 0x1000, 2, pl.MemorySpace.Vec, pl.NZ)
                pl.move(fractals, loaded(one([64, 32], F16, 0, 1), a, [64, 32], [0, 0]))
                pl.move(a_l1, fractals)
            pl.system.sync_all([out], mode=pl.SyncAllMode.SOFT)
        with pl.section_cube():
            b_l1 = loaded(one([64, 32], F16, 0x1000, 1, pl.MemorySpace.Mat), b, [64, 32], [0, 0])
            pl.system.sync_all([out], mode=pl.SyncAllMode.SOFT)
            pl.store(out, cube_examples.multiplied(a_l1, b_l1, F16, F16), [0, 0])

    a, b, out = *torch.randint(-3, 4, (2, 64, 32)).half(), poisoned(32, 32)
    kernel(a, b, out)
    assert torch.equal(out, (a.T @ b).float())


@pl.jit
def strays(case: I32, index: I32):
    with pl.section_vector():
        a, t, idx = (
            one([2, 40], F32, 0, 0),
            one([2, 40], F32, 0x1000, 1),
            one([2, 40], I32, 0x2000, 2),
        )
        pl.expands(idx, index)
        if case == 0:
            pl.gather(t, a, idx, idx)
        elif case == 1:
            pl.scatter(t, a, idx)
        elif case == 2:
            pl.gatherb(t, a, idx)
        elif case == 3:
            pl.sort32(t, a, pl.reinterpret(idx, dtype=pl.DT_UINT32))
        else:
            pl.set_validshape(a, [1, 40])
            pl.partadd(t, a, a)


@pytest.mark.parametrize(
    ("case", "index", "message"),
    [
        (0, 80, "index 80 is outside 0 to 79"),
        (0, -1, "is outside 0 to 79"),
        (1, 80, "index 80 is outside 0 to 79"),
        (2, 289, "index 289 is outside 0 to 288"),
        (3, 0, "sort32 needs tmp"),
        (4, 0, r"one source needs the valid shape \[2, 40\]"),
    ],
)
def test_faults(case, index, message):
    with pytest.raises(pypto_ops.PyptoError, match=message):
        strays(case, index)


def test_a_merge_of_tiles_that_are_all_alike_is_ambiguous():
    @pl.jit
    def kernel():
        with pl.section_vector():
            tiles = pl.make_tile_group(type=pl.TileType([1, 64], F32), addrs=0, depth=4)
            pl.mrgsort2(tiles[0], tiles[1], tiles[2], tiles[3])

    with pytest.warns(pypto_ops.errors.KernelWarning, match="make tmp the widest"):
        pypto_ops.emit(kernel, target="ir")
