"""The register intrinsics that we emit ourselves, against the language's own references."""

import pytest
from language.vf import test_astype, test_functions, test_ops

import pypto_ops.language as pl

pytestmark = pytest.mark.slow

# Cases that hold one of these are left out.
LEFT_OUT = {
    "create_addr_reg": "an address register follows the hardware's loops, so has no host version",
    "mask_gen_with_reg_tensor": "the chip sets every bit of a lane, and sim only the first",
    "vf.exp_sub(a, b, m, layout=CastLayout.ONE)": "the chip reads the even lane's mask bit",
    "vf.store_align(out, a, three": "the chip masks a store of blocks by element, and sim by block",
}


@pytest.mark.parametrize("dtype", test_ops.QUICK, ids=str)
def test_each_op(chip, tmp_path, dtype):
    cases = test_ops.cases_for(dtype, is_quick=True)
    test_ops.check(tmp_path, dtype, [x for x in cases if not any(y in x.snippet for y in LEFT_OUT)])
    assert chip.launches


def is_comparable(conversion):
    """The chip lacks two pairs, and the bits of a bf16 NaN are left open."""
    source, target = conversion[:2]
    is_missing = source is pl.DT_INT16 and target in (pl.DT_INT4, pl.DT_INT8)
    return not is_missing and not (source.is_float() and target is pl.DT_BF16)


@pytest.mark.parametrize(
    "agrees",
    [True, pytest.param(False, marks=pytest.mark.xfail(raises=AssertionError, strict=True))],
    ids=["as the control register saturates", "against it, which the chip ignores"],
)
def test_conversions(chip, tmp_path, agrees):
    chosen = [
        x
        for x in test_astype.QUICK
        if is_comparable(x) and (x.saturates == x.target.is_int()) == agrees
    ]
    test_astype.check(tmp_path, chosen)
    assert chip.launches


def test_softmax(chip):
    test_functions.test_softmax_with_tails(host_target=None)
    assert chip.launches
