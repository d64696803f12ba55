"""The kernels must mean the same to Huawei's compiler, whose rules differ from ours in places."""

import pytest

from pypto_ops.ir.nodes import Op, walk
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import library_variants


def half_locked_moves(kernel):
    return [
        f"{op.location.file}:{op.location.line}"
        for program in kernel.programs
        for op in walk(program.body)
        if isinstance(op, Op) and op.definition.name == "move" and len(op.locks) == 1
    ]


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


@pytest.mark.slow
@pytest.mark.parametrize("op", ["matmul", "attention"])
def test_a_tensor_is_loaded_in_one_order(op):
    """That compiler would use the transposing order for all of them."""
    for variant in {v.name: v for v in library_variants([op])}.values():
        for program in variant.translate().programs:
            orders = {}
            for load in walk(program.body):
                if isinstance(load, Op) and load.definition.name == "load":
                    order = load.args["order"]
                    assert orders.setdefault(load.args["src_tensor"], order) == order, load.location
