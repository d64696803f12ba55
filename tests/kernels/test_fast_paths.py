"""The library's kernels must stay within what the `cpu` target runs quickly."""

import pytest

from pypto_ops.cli.prebuild.samples import OPS, library_variants
from pypto_ops.ir.passes.origins import read_params, written_params


@pytest.mark.parametrize("op", OPS)
def test_no_kernel_reads_a_tensor_that_it_writes(op):
    """Its blocks could not be run again, so its loops could skip no store."""
    for variant in {v.name: v for v in library_variants([op], "cpu")}.values():
        kernel = variant.translate()
        assert [x.name for x in written_params(kernel) if x in read_params(kernel)] == [], variant
