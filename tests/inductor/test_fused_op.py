"""`torch.ops.pypto.fused` on specs written by hand: the format, and the source it stands for."""

import json
import random

import pytest
import torch
from expecttest import assert_expected_inline
from support import check_op, randn

import pypto_ops
from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.spec import Spec
from pypto_ops.generate.writer import write_module
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.selection import target_for

fused = torch.ops.pypto.fused

# Users' saved programs hold strings like these, so every later release must read them as they are.
VERSION_1_PRODUCT = (
    "{'version':1,'product':'bf16','inputs':[['bf16',0],['fp32',1]],'constants':[0.5],"
    "'steps':[['add',['p','x0']],['gelu',['v0']],['mul',['v1','c0']],['add',['v2','x1']]],"
    "'outputs':[['v0','bf16',0],['v3','fp32',1]],'ranks':[3],'order':[]}"
)
VERSION_1_POINTWISE = (
    "{'version':1,'product':null,'inputs':[['fp16',0],['bool',0]],'constants':[0.0,-Infinity],"
    "'steps':[['where_ne',['x1','c0','x0','c1']]],'outputs':[['v0','fp16',0]],'ranks':[],"
    "'order':[1,0]}"
)


def product_args():
    return [*(randn(*shape).bfloat16() for shape in [(18, 20), (20, 33), (33,)]), randn(9, 33)]


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_version_1_product(target, index):
    def reference(a, b, bias, positions):
        h = torch.addmm(bias, a, b)
        return [h, torch.nn.functional.gelu(h).view(2, 9, 33) / 2 + positions][index]

    def ours(*args):
        return fused(args, [2, -1, 33], VERSION_1_PRODUCT)[index]

    with pypto_ops.target(target):
        check_op(ours, reference, *product_args())


def test_a_version_1_pointwise_kernel():
    x, keep = randn(70, 9).half().t(), randn(9, 1) > 0
    (ours,) = fused([x, keep], [], VERSION_1_POINTWISE)
    assert torch.equal(ours, torch.where(keep, x, -torch.inf)) and ours.stride() == (1, 9)


# x0 / row_sum(x0) * x1, and the sum.
VERSION_2_ROWS = (
    "{'version':2,'product':null,'inputs':[['fp32',0,'full'],['fp32',0,'row']],'constants':[],"
    "'steps':[['row_sum',['x0']],['div',['x0','v0']],['mul',['v1','x1']]],"
    "'outputs':[['v2','fp32',0,'full'],['v0','fp32',0,'row']],'ranks':[],'order':[]}"
)


@pytest.mark.parametrize("shape", [(3, 70, 9), (3, 1), (3, 0), (0, 5), (9,), (2, 3, 2, 3, 4)])
def test_a_version_2_kernel_along_rows(shape):
    x, scale = torch.rand(*shape[::-1]).permute(*range(len(shape))[::-1]), randn(*shape[-2:-1], 1)
    total = x.sum(-1, keepdim=True)
    ours = fused([x, scale], [], VERSION_2_ROWS)
    torch.testing.assert_close(ours, [x / total * scale, total])


def test_a_per_row_input_must_not_vary_along_its_rows():
    with pytest.raises(pypto_ops.LaunchError, match=r"cannot broadcast \[3, 4\] to \[3, 1\]"):
        fused([randn(3, 4), randn(3, 4)], [], VERSION_2_ROWS)


def test_opcheck():
    torch.library.opcheck(fused.default, (product_args(), [2, -1, 33], VERSION_1_PRODUCT))


@pytest.mark.parametrize("text", [VERSION_1_PRODUCT, VERSION_1_POINTWISE])
def test_version_1_becomes_version_2_with_every_tensor_full(text):
    spec = Spec.from_text(text)
    added = spec.to_text().replace(",'full'", "").replace(",'products':1", "")
    assert added == text.replace("'version':1", "'version':2")
    assert Spec.from_text(spec.to_text()) == spec


def changed(**fields):
    spec = json.loads(Spec.from_text(VERSION_1_PRODUCT).to_text().replace("'", '"')) | fields
    return json.dumps(spec).replace('"', "'")


def with_input(*first):
    return changed(inputs=[first, ["fp32", 1, "full"]])


MALFORMED = [
    ("", "not a valid kernel spec"),
    ("[1]", "not a valid kernel spec"),
    ("[" * 30_000, "nested too deeply|Expecting value"),
    (" " * 10**7, "10000000 characters"),
    ("{'version':1}", "product is missing"),
    ("{'version':true}", "no version"),
    (changed(version=0), "no version 0"),
    (changed(version=1), "inputs is malformed"),
    (changed(extra=1), "extra is unknown"),
    (changed(version=3), "version 3.*upgrade pypto-ops"),
    (with_input("fp32", 0, "tall"), "unknown shape class tall"),
    (changed(steps=[["row_sum", ["p"]]]), "along rows goes with neither"),
    (changed(product=None, steps=[], outputs=[["x0", "fp32", 0, "row"]]), "more than one value"),
    (changed(product="bool"), "a product cannot be bool"),
    (changed(products=3), "cannot have 3 products"),
    (with_input("fp64", 0, "full"), "unknown dtype fp64"),
    (with_input("int64", 0, "full"), "integers do not go with a product"),
    (with_input("fp32", 2, "full"), "frame 2 has no rank"),
    (with_input("fp32", -1, "full"), "natural numbers"),
    (with_input("fp32", "0", "full"), "inputs is malformed"),
    (changed(ranks=[10**30]), "at most 64 axes"),
    (changed(inputs=[["fp32", 0, "full"]] * 15), "at most 16 tensors"),
    (changed(outputs=[]), "needs an output"),
    (changed(outputs=[["c0", "fp32", 0, "full"]]), "c0 cannot be an output"),
    (changed(outputs=[["p", "fp32", 0, "scalar"]]), "only an input"),
    (changed(constants=["print()"]), "a constant cannot be print"),
    (changed(constants=[2**63]), "does not fit 64 bits"),
    (changed(constants=[2]), "mul cannot take"),
    (changed(steps=[["print", ["p"]]]), "unknown function print"),
    (changed(steps=[["neg", ["p); print("]]]), "neg cannot take"),
    (changed(steps=[["neg", ["v0"]]]), "neg cannot take"),
    (changed(steps=[["add", ["c0", "p"]]]), "add cannot take"),
    (changed(steps=[["add", ["p"]]]), "add cannot take"),
    (changed(steps=[["neg", ["p"]]] * 129), "more than 128 steps"),
    (changed(order=[1, 0]), "an order goes with neither"),
    (changed(steps=[["neg", ["p"]]] * 40 + [["neg", [f"v{i}"]] for i in range(40)]), "fit the UB"),
]


@pytest.mark.parametrize(("text", "message"), MALFORMED, ids=[message for _, message in MALFORMED])
def test_a_malformed_spec_is_refused(text, message):
    with pytest.raises(pypto_ops.LaunchError, match=message):
        fused(product_args(), [2, 9, 33], text)


# x0 < n along each row, times a number in memory, where n ends the sizes.
VERSION_2_SCALARS = (
    "{'version':2,'product':null,'inputs':[['int32',0,'full'],['bf16',0,'scalar']],"
    "'constants':['int'],'steps':[['column',[]],['int_add',['x0','v0']],['int_fill',['c0']],"
    "['int_lt',['v1','v2']],['mul',['v3','x1']]],'outputs':[['v4','fp32',0,'full']],"
    "'ranks':[],'order':[],'products':1}"
)


def test_a_version_2_kernel_with_integers_and_scalars():
    x, factor = torch.randint(9, (3, 70), dtype=torch.int32), torch.tensor(2.5).bfloat16()
    (ours,) = fused([x, factor], [30], VERSION_2_SCALARS)
    assert torch.equal(ours, (x + torch.arange(70) < 30) * 2.5)
    with pytest.raises(pypto_ops.LaunchError, match="a scalar input is one number"):
        fused([x, x.bfloat16()], [30], VERSION_2_SCALARS)


JUNK = [None, True, -1, 0, 1, 2, 65, 10**30, 0.5, float("nan"), "", "a\nb", "\ud800", [], {}, [[]]]
JUNK += [
    "p",
    "p1",
    "x0",
    "x1",
    "c0",
    "v0",
    "v1",
    "y0",
    "int",
    "float",
    "int64",
    "bool",
    "row",
    "scalar",
    "row_sum",
    "column",
    "fill",
    "to_int",
]


def damaged(value, rng):
    """Replaces, drops or repeats one part, at any depth."""
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.05:
        return rng.choice(JUNK)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (draw := rng.random()) < 0.1:
        del value[key]
    elif draw < 0.2 and isinstance(value, list):
        value[key:key] = [value[key]] * rng.choice([1, 20, 300])
    else:
        value[key] = damaged(value[key], rng)
    return value


@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_damaged_spec_is_refused_or_is_still_a_spec(count):
    rng, outcomes = random.Random(count), set()
    rows, integers = [randn(3, 4), randn(3, 1)], [torch.ones(3, 4).int(), randn(1).bfloat16()]
    calls = [
        (product_args(), [2, 9, 33], VERSION_1_PRODUCT),
        ([randn(3, 4).half(), randn(3, 4) > 0], [], VERSION_1_POINTWISE),
        (rows, [], VERSION_2_ROWS),
        (integers, [3], VERSION_2_SCALARS),
    ]
    for _ in range(count):
        args, sizes, text = rng.choice(calls)
        if rng.random() < 0.2:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice("[]{},:'0-e\\\0") + text[at + rng.randrange(3) :]
        else:
            text = json.dumps(damaged(json.loads(text.replace("'", '"')), rng))
        try:
            plan = make_plan(OPS["fused"], (args, sizes, text), target_for("cpu"))
            outcomes.add(len(plan.launches))
        except pypto_ops.LaunchError as error:
            assert len(str(error)) < 600
            outcomes.add("refused")
    assert outcomes == {1, "refused"}


@pytest.mark.parametrize(
    ("index", "tensor", "sizes", "message"),
    [
        (2, randn(33), [2, 9, 33], "this kernel takes .*bf16"),
        (1, randn(21, 33).bfloat16(), [2, 9, 33], "cannot multiply"),
        (3, randn(8, 33), [2, 9, 33], r"cannot broadcast \[8, 33\]"),
        (3, randn(9, 33), [3, 9, 33], "cannot view"),
        (3, randn(9, 33), [18, 33], "takes 3 sizes"),
    ],
)
def test_arguments_that_do_not_suit_the_spec_are_refused(index, tensor, sizes, message):
    args = product_args()
    args[index] = tensor
    with pytest.raises(pypto_ops.LaunchError, match=message):
        fused(args, sizes, VERSION_1_PRODUCT)


def test_the_source_of_a_product():
    assert_expected_inline(
        write_module(kind_of(Spec.from_text(VERSION_1_PRODUCT))),
        """\
\"\"\"v0 = (a @ b) + x0; y0 = v0; y1 = (gelu(v0) * c0) + x1\"\"\"

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_ring, take
from pypto_ops.kernels.common.functions import gelu
from pypto_ops.kernels.common.handoff import close_ub_channel, release_ub
from pypto_ops.kernels.tiling.epilogue import (
    EpilogueKey, chunk_shape, input_tensor, locate_chunk, open_product, produce, product_chunk
)
from pypto_ops.kernels.tiling.gemm import my_tiles, output_tensor, set_up_cube


@dataclass
class Tiling:
    outer: int
    inner: int
    m: int
    n: int
    k: int
    tile_m: int
    tile_n: int
    tile_k: int
    last_k: int
    uncut: int
    pieces_down: int
    pieces_across: int
    strides: "int[12]"
    c0: float


@pl.jit(tiling_key=EpilogueKey)
def fused_matmul(
    a: pl.Ptr[pl.DT_BF16],
    b: pl.Ptr[pl.DT_BF16],
    x0: pl.Ptr[pl.DT_BF16],
    x1: pl.Ptr[pl.DT_FP32],
    y0: pl.Ptr[pl.DT_BF16],
    y1: pl.Ptr[pl.DT_FP32],
    tiling: Tiling,
):
    cube = set_up_cube(a, b, pl.DT_BF16, tiling, TransA, TransB, Overlap)
    x0s = input_tensor(x0, pl.DT_BF16, tiling, 2)
    x1s = input_tensor(x1, pl.DT_FP32, tiling, 3)
    y0s = output_tensor(y0, pl.DT_BF16, tiling)
    y1s = output_tensor(y1, pl.DT_FP32, tiling)
    product = open_product(pl.DT_FP32, Split)
    shape = chunk_shape(8, Split)
    x0_ring = make_ring(shape, pl.DT_BF16)
    x1_ring = make_ring(shape, pl.DT_FP32)
    y0_ring = make_ring(shape, pl.DT_BF16)
    y1_ring = make_ring(shape, pl.DT_FP32)
    t0 = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP32))
    t1 = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP32))

    first, end = my_tiles(cube, tiling)
    for index in pl.range(first, end):
        share = produce(product, cube, tiling, index)
        with pl.section_vector():
            for row in pl.range(0, share.rows, shape[0]):
                place = locate_chunk(share, row, shape)
                value = product_chunk(product, pl.DT_FP32, shape, row, place)
                x0_chunk = load(x0_ring, x0s, place)
                x1_chunk = load(x1_ring, x1s, place)
                y0_chunk = take(y0_ring, place)
                y1_chunk = take(y1_ring, place)
                pl.set_validshape(t0, place.shape)
                pl.set_validshape(t1, place.shape)
                pl.cast(t0, x0_chunk, mode=pl.RoundMode.CAST_NONE)
                pl.add(value, value, t0)
                pl.cast(y0_chunk, value, mode=pl.RoundMode.CAST_RINT)
                gelu(t1, value, t1, t0)
                pl.mul(t1, t1, tiling.c0)
                pl.add(y1_chunk, t1, x1_chunk)
                pl.store(y0s, y0_chunk, place.offsets)
                pl.store(y1s, y1_chunk, place.offsets)
            release_ub(product)
    close_ub_channel(product)
""",
    )


def test_the_source_of_a_pointwise_kernel():
    assert_expected_inline(
        write_module(kind_of(Spec.from_text(VERSION_1_POINTWISE))),
        """\
\"\"\"y0 = where_ne(x1, c0, x0, c1)\"\"\"

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_ring, take
from pypto_ops.kernels.tiling.elementwise import (
    ElementwiseKey, chunk_shape, input_tensor, locate, my_chunks, output_tensor
)


@dataclass
class Tiling:
    batch: int
    rows: int
    cols: int
    strides: "int[4]"
    c0: float
    c1: float


@pl.jit(tiling_key=ElementwiseKey)
def fused_pointwise(
    x0: pl.Ptr[pl.DT_FP16],
    x1: pl.Ptr[pl.DT_UINT8],
    y0: pl.Ptr[pl.DT_FP16],
    tiling: Tiling,
):
    x0s = input_tensor(x0, pl.DT_FP16, tiling, 0)
    x1s = input_tensor(x1, pl.DT_UINT8, tiling, 1)
    y0s = output_tensor(y0, pl.DT_FP16, tiling)
    count = 4096
    width = pl.min(Width, count)
    shape = chunk_shape(width, count)
    x0_ring = make_ring(shape, pl.DT_FP16)
    x1_ring = make_ring(shape, pl.DT_UINT8)
    y0_ring = make_ring(shape, pl.DT_FP16)
    t0 = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP32))
    t1 = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP32))
    t2 = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP32))
    narrow_fp16 = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP16))
    mask = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_UINT8))

    with pl.section_vector():
        first, end = my_chunks(tiling, width, count)
        for index in pl.range(first, end):
            place = locate(tiling, width, index, count)
            x0_chunk = load(x0_ring, x0s, place)
            x1_chunk = load(x1_ring, x1s, place)
            y0_chunk = take(y0_ring, place)
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            pl.set_validshape(t2, place.shape)
            pl.set_validshape(narrow_fp16, place.shape)
            pl.set_validshape(mask, place.shape)
            pl.cast(narrow_fp16, x1_chunk, mode=pl.RoundMode.CAST_NONE)
            pl.cast(t0, narrow_fp16, mode=pl.RoundMode.CAST_NONE)
            pl.cast(t1, x0_chunk, mode=pl.RoundMode.CAST_NONE)
            pl.ne(mask, t0, tiling.c0)
            pl.select(t0, mask, t1, tiling.c1, t2)
            pl.cast(y0_chunk, t0, mode=pl.RoundMode.CAST_RINT)
            pl.store(y0s, y0_chunk, place.offsets)
""",
    )
