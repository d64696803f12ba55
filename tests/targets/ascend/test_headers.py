"""Generated sources against the real a5 headers. They skip without PTO-ISA or a recent clang."""

import catalog
import pytest
from catalog import examples, graphs, scalar_examples
from support import FLOATS

from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import library_variants
from pypto_ops.runtime.emit import captured_variants, rehearsal, write

BATCH = 100


def sources_of(variants):
    assert variants
    return [write(variant.translate(), "ascend") for variant in variants]


def example_source(check):
    with captured_variants() as variants:
        check()
    return sources_of(variants)[0]


def test_every_op(a5):
    assert a5.errors(*map(example_source, catalog.CHECKS)) == ""


def test_structs_printing_threads_and_pipelines(a5):
    assert a5.errors(*(write(kernel, "ascend") for kernel in scalar_examples.kernels())) == ""


PLANTED = {
    "L0A in the wrong fractal order": (
        examples.check_on_the_cube,
        "TileType::Left, half, 32, 32, BLayout::ColMajor",
        "TileType::Left, half, 32, 32, BLayout::RowMajor",
    ),
    "a UB row that is not 32 bytes": (examples.check_shared_ids, "float, 1, 64,", "float, 1, 63,"),
    "a tile past the end of the UB": (examples.check_shared_ids, "0x1000>", "0x40000>"),
    "a misaligned tile": (examples.check_shared_ids, "0x1000>", "0x1004>"),
    "an add of two dtypes": (examples.check_elementwise, "float, 32, 64,", "int32_t, 32, 64,"),
    "a bias of the wrong dtype": (examples.check_on_the_cube, "Bias, float", "Bias, half"),
    "a misspelled instruction": (examples.check_shared_ids, "TADD(", "TADDD("),
}


@pytest.mark.parametrize("mistake", PLANTED)
def test_a_planted_error_is_caught(a5, mistake):
    check, right, wrong = PLANTED[mistake]
    source = example_source(check)
    assert right in source
    assert "error" in a5.errors(source.replace(right, wrong))


@pytest.mark.slow
@pytest.mark.parametrize("op", public_ops())
def test_every_variant_of_the_library(a5, op):
    sources = sources_of(library_variants([op]))
    for first in range(0, len(sources), BATCH):
        assert a5.errors(*sources[first : first + BATCH]) == ""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_generated_kernels(a5, dtype):
    with rehearsal("ascend") as variants:
        for graph in graphs.GRAPHS:
            # No kernel runs in a rehearsal, so ATen's gradients would be given garbage as indices.
            trains = graph is not graphs.looked_up
            args = [x.requires_grad_(trains) for x in graphs.inputs(dtype)]
            result = graphs.compiled(graph)(*args)
            if result.requires_grad:
                result.sum().backward()
    assert {"fused_matmul", "fused_pointwise", "fused_into"} <= {
        variant.name for variant in variants
    }
    assert a5.errors(*sources_of(variants)) == ""
