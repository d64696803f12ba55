"""Tensors whose bytes are not their values: the result is right, or there is a `LaunchError`."""

import pytest
import torch
from support import poisoned, randn
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import pypto_ops
import pypto_ops.language as pl
from pypto_ops import LaunchError
from pypto_ops.inductor.direct_calls import call_site

ops = torch.ops.pypto
Row = pl.Tensor[[8], pl.DT_FP32]


@pl.jit()
def first(x: pl.Ptr[pl.DT_FP32], out: Row):
    with pl.section_vector():
        out[0] = pl.make_tensor(x, [8])[0]


def shrunk(x, size):
    x.untyped_storage().resize_(size)
    return x


UNREADABLE = {
    "meta or fake ones": lambda: torch.ones(8, device="meta"),
    r"meta or fake ones \(x\)": lambda: FakeTensorMode().from_tensor(torch.ones(8)),
    "resolve_neg": lambda: torch._neg_view(torch.ones(8)),
    "resolve_conj": lambda: torch.ones(8, dtype=torch.complex64).conj(),
    "expected torch.float32, got torch.float64": lambda: torch.ones(8).double(),
    "expected torch.float32, got torch.int32": lambda: torch.ones(8).int(),
    "storage has 0 bytes.* need 32": lambda: shrunk(torch.ones(8), 0),
    "storage has 60 bytes.* need 64": lambda: shrunk(torch.ones(16)[8:], 60),
    "storage has 56 bytes.* need 60": lambda: shrunk(torch.ones(16)[::2], 56),
    "this Tensor has no memory": lambda: torch._efficientzerotensor(8),
    "TwoTensor has no memory": lambda: TwoTensor(torch.ones(8), torch.ones(8)),
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_a_kernel_refuses(message):
    first(torch.ones(8), poisoned(8))
    with pytest.raises(LaunchError, match=message):
        first(UNREADABLE[message](), poisoned(8))


def test_a_pointer_takes_the_dtypes_that_its_kernel_means():
    @pl.jit(datatype={"chosen": "dtype"})
    def kernel(
        out: Row,
        floats: pl.Ptr[pl.DT_UINT8],
        bits: pl.Ptr[pl.DT_UINT8],
        chosen: pl.Ptr[pl.DT_UINT8],
        unused: pl.Ptr[pl.DT_FP16],
    ):
        with pl.section_vector():
            out[0] = pl.make_tensor(floats, [1], dtype=pl.DT_FP32)[0]
            out[1] = pl.make_tensor(bits, [1], dtype=pl.DT_INT16)[0]
            out[2] = pl.make_tensor(chosen, [1], dtype=dtype)[0]

    launch, out = kernel[None, 1, {"chosen": pl.DT_BF16}], poisoned(8)
    one = torch.ones(1)
    for floats in (one, one.view(torch.uint8)):
        launch(out, floats, one.bfloat16(), one.bfloat16(), one)
        assert out[:3].tolist() == [1, 0x3F80, 1]
    with pytest.raises(LaunchError, match=r"floats: expected torch\.float32, got torch\.float64"):
        launch(out, one.double(), one, one.bfloat16(), one)
    with pytest.raises(LaunchError, match=r"chosen: expected torch\.bfloat16, got torch\.float16"):
        launch(out, one, one, one.half(), one)


def test_an_empty_tensor_is_not_none(host_target):
    @pl.jit()
    def kernel(out: Row, x: pl.Ptr[pl.DT_FP32]):
        kind = pl.TileType([1, 8], pl.DT_FP32)
        tile = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0]).current()
        with pl.section_vector():
            pl.expands(tile, 1.0 if x is None else 2.0)
            pl.store(out, tile, [0])

    # The third of like launches is played back.
    for x, expected in [(None, 1), (torch.empty(0), 2), (torch.ones(4)[4:], 2), (None, 1)]:
        for _ in range(3):
            kernel(out := poisoned(8), x)
            assert out.eq(expected).all()


@pypto_ops.custom_op("pypto_tests::first_into", mutates_args=["out"])
def first_into(x: Tensor, out: Tensor) -> None:
    first(x, out)


@pytest.mark.parametrize("launch", [first, first_into])
def test_a_write_to_a_tensor_that_autograd_tracks(launch):
    leaf, x = torch.ones(2, 8, requires_grad=True), torch.full([8], 5.0)
    for out in (leaf[0], (leaf * 3)[1], leaf.sum(0)):
        with pytest.raises(LaunchError, match=r"argument out: .* autograd tracks it"):
            launch(x, out)
        assert out[0] != 5
    with forward_ad.dual_level(), pytest.raises(LaunchError, match="autograd tracks it"):
        launch(x, forward_ad.make_dual(torch.ones(8), torch.ones(8)))
    with torch.no_grad():
        launch(x, leaf[0])
    launch(leaf[0], out := poisoned(8))
    assert out[0] == 5


# Each op, with the shapes of its tensors.
CALLS = {
    "add": [(6, 40), (40,)],
    "linear": [(6, 40), (24, 40), (24,)],
    "layer_norm": [(6, 40), (40,), (40,)],
    "_rope": [(6, 40)] * 3,
}
ROUTES = {
    "dispatcher": lambda name: getattr(ops, name),
    "inference": lambda name: torch.inference_mode()(getattr(ops, name)),
    "compiled graph": call_site,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CALLS)
def test_an_op_on_its_first_and_its_later_calls(name, route):
    op, args = ROUTES[route](name), [randn(*shape) for shape in CALLS[name]]
    expected = getattr(ops, name)(*args)
    for _ in range(3):
        for at, x in enumerate(args):
            before, after = args[:at], args[at + 1 :]
            assert torch.equal(op(*before, torch._neg_view(-x), *after), expected)
            with pytest.raises(LaunchError, match="meta"):
                op(*before, x.to("meta"), *after)
            at_the_end = torch.cat([x, x])[len(x) :]
            for small in (shrunk(x.clone(), 0), shrunk(at_the_end, 2 * x.nbytes - 4)):
                with pytest.raises(LaunchError, match=f"pypto.{name}: argument .* storage has"):
                    op(*before, small, *after)
            zeros = torch._efficientzerotensor(x.shape), torch.zeros_like(x)
            assert torch.equal(*(op(*before, zero, *after) for zero in zeros))
            assert torch.equal(op(*args), expected)


def test_an_op_checks_a_storage_before_it_is_copied():
    with pytest.raises(LaunchError, match="argument x: its storage has 4 bytes"):
        ops.softmax(shrunk(randn(40, 6).t(), 4))


def test_a_scalar_on_the_cpu_goes_along_with_a_meta_tensor():
    meta = torch.ones(3, device="meta")
    assert ops.add(torch.tensor(2.0), meta).is_meta
    with pytest.raises(LaunchError, match="share a device"):
        ops.add(torch.ones(3), meta[0])
