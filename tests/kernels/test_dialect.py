"""The kernels must mean the same to Huawei's compiler, whose rules differ from ours in places."""

import re
from collections import Counter
from pathlib import Path

import pytest
from support import tile

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.ir.nodes import Op, walk
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import library_variants
from pypto_ops.runtime.emit import Variant


def half_locked_moves(kernel):
    return [
        f"{op.location.file}:{op.location.line}"
        for program in kernel.programs
        for op in walk(program.body)
        if isinstance(op, Op) and op.definition.name == "move" and len(op.locks) == 1
    ]


@pytest.mark.parametrize(("ids", "count"), [([1], 0), (None, 1)])
def test_the_check_finds_a_half_locked_move(ids, count):
    @pl.jit()
    def kernel():
        kind = pl.TileType([32, 32], pl.DT_FP32)
        copy = pl.make_tile_group(type=kind, addrs=0x1000, mutex_ids=ids, depth=1).current()
        source = tile(0)
        with pl.section_vector():
            pl.move(copy, source)

    assert len(half_locked_moves(Variant(kernel[None, 1], ()).translate())) == count


@pytest.mark.parametrize(
    "op",
    [
        op if op == "quant_matmul" else pytest.param(op, marks=pytest.mark.slow)
        for op in public_ops()
    ],
)
def test_a_move_has_mutexes_on_both_tiles_or_neither(op):
    """With only one, that compiler takes no lock at all, and the move races."""
    variants = library_variants([op])
    one_of_each = {(v.name, *v.launcher.dtypes.values()): v for v in variants}
    for variant in one_of_each.values():
        assert half_locked_moves(variant.translate()) == [], variant


@pytest.mark.parametrize(
    "op",
    [
        "matmul",
        *(pytest.param(op, marks=pytest.mark.slow) for op in ("attention", "varlen_attention")),
    ],
)
def test_a_tensor_is_loaded_in_one_order(op):
    """That compiler would use the transposing order for all of them."""
    orders = {}
    for variant in {v.name: v for v in library_variants([op])}.values():
        for program in variant.translate().programs:
            for load in walk(program.body):
                if isinstance(load, Op) and load.definition.name == "load":
                    key = variant.name, program.core, load.args["src_tensor"]
                    order = load.args["order"]
                    assert orders.setdefault(key, order) == order, load.location
    assert orders


def test_no_two_files_or_kernels_share_a_name():
    """The copy for that compiler is one flat package, and it builds in a folder for each kernel."""
    files = list((Path(pypto_ops.__file__).parent / "kernels").glob("*/[a-z]*.py"))
    sources = "".join(file.read_text() for file in files)
    kernels = re.findall(r"@pl\.jit\(.*?\)\ndef (\w+)", sources, re.DOTALL)
    for names in ([file.name for file in files], kernels):
        assert names and [name for name, count in Counter(names).items() if count > 1] == []
