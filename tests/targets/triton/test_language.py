"""Users' kernels either give the right answer or are refused at a line."""

import catalog
import pytest
import torch
from catalog import examples

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.language import vf

Matrix = pl.Tensor[[8, 64], pl.DT_FP32]
# Each of these uses only what the target has.
SUPPORTED = [
    check
    for check in catalog.CHECKS
    if check.__module__ == examples.__name__ and check is not examples.check_between_blocks
]


@pytest.mark.parametrize("check", catalog.CHECKS)
def test_every_op(on_triton, check):
    try:
        check()
    except pypto_ops.CompileError as error:
        assert check not in SUPPORTED, error
        assert error.rule.startswith("the triton target cannot express") and error.location


@pytest.mark.slow
@pytest.mark.parametrize("check", SUPPORTED)
def test_what_is_interpreted_also_compiles(gpu, check):
    with pytest.raises(AssertionError):  # the mock computes nothing
        check()
    assert gpu.launches


def tile(address=0, dtype=pl.DT_FP32, shape=(8, 64)):
    return pl.make_tile(pl.TileType(shape, dtype), addr=address)


def reinterprets(x):
    pl.load(tile(), x, [0, 0])
    pl.store(x, tile(dtype=pl.DT_INT32), [0, 0])  # <-


def overlaps(x):
    pl.load(tile(), x, [0, 0])
    pl.store(x, tile(32), [0, 0])  # <-


@pl.vector_function
def doubled(t):
    everything = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    value = vf.load_align(t, 0)
    vf.store_align(t, vf.add(value, value, everything), everything)


def uses_registers(x):
    doubled(tile())  # <-


@pl.simt.function(max_threads=8)
def cleared(x):
    x[0, pl.simt.linear_thread_idx()] = 0


def uses_threads(x):
    pl.simt.launch(cleared, threads=8, args=(x,))  # <-


def meets_other_blocks(x):
    pl.system.sync_all()  # <-


def prints(x):
    pl.printf("%f", x[0, 0])  # <-


def sorts(x):
    pl.sort32(tile(0, shape=(8, 128)), tile(0x1000), tile(0x2000, pl.DT_UINT32))  # <-


def rounds_down(x):
    pl.cast(tile(0x1000, pl.DT_FP16), tile(), mode=pl.RoundMode.CAST_FLOOR)  # <-


@pytest.mark.parametrize(
    "body, what",
    [
        (reinterprets, "reinterpreted bytes"),
        (overlaps, "reinterpreted bytes"),
        (uses_registers, "a vector function"),
        (uses_threads, "SIMT"),
        (meets_other_blocks, "sync_all"),
        (prints, "printf"),
        (sorts, "sort32"),
        (rounds_down, "a cast from DT_FP32 to DT_FP16 in mode CAST_FLOOR"),
    ],
)
def test_a_refusal_names_the_construct_and_its_line(on_triton, body, what):
    @pl.jit()
    def kernel(x: Matrix):
        with pl.section_vector():
            body(x)

    x = torch.ones(8, 64)
    with pytest.raises(pypto_ops.CompileError, match=f"cannot express {what}") as caught:
        kernel(x)
    assert caught.value.location.text.endswith("# <-"), caught.value
    assert x.eq(1).all()


def test_a_cube_core_that_runs_ahead_is_refused(on_triton):
    @pl.jit()
    def kernel(x: Matrix, count: pl.DT_INT64):
        with pl.section_cube():
            for _ in pl.range(2 * count):
                pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=0)
        with pl.section_vector():
            for _ in pl.range(count):
                pl.system.wait_cross_core(pipe=pl.PipeType.V, event_id=0)  # <-
                pl.system.wait_cross_core(pipe=pl.PipeType.V, event_id=0)

    with pytest.raises(pypto_ops.CompileError, match="do not run in lock step") as caught:
        kernel(torch.ones(8, 64), 3)
    assert caught.value.location.text.endswith("# <-")


@pl.jit()
def copy_rows(x: pl.Ptr[pl.DT_FP32], out: Matrix, start: pl.DT_INT64, pitch: pl.DT_INT64):
    with pl.section_vector():
        rows = tile()
        pl.load(rows, pl.make_tensor(x, [start + 8, 64], [pitch, 1]), [start, 0])
        pl.store(out, rows, [0, 0])


@pytest.mark.cpu_only
@pytest.mark.parametrize("start, pitch", [(1, 64), (0, 2**32 + 64), (2**26, 64)])
def test_the_interpreter_stays_inside_allocations(on_triton, start, pitch):
    """In 32 bits the last two would wrap around to the tensor's start, and pass unnoticed."""
    with pytest.raises(pypto_ops.LaunchError, match="outside its tensor"):
        copy_rows(torch.ones(8, 64), torch.ones(8, 64), start, pitch)


@pytest.mark.cpu_only
@pytest.mark.parametrize("start, pitch", [(0, 2**29), (2**25, 64)])
def test_offsets_past_32_bits(on_triton, tmp_path, start, pitch):
    """The tensor is a sparse file, so only the rows that are touched take memory."""
    size = (start + 8) * pitch
    x = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size)
    rows, out = x.view(-1, pitch)[start:, :64].normal_(), torch.empty(8, 64)
    copy_rows(x, out, start, pitch)
    assert torch.equal(out, rows)
    (tmp_path / "sparse").unlink()
