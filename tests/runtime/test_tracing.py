"""Wherever PyTorch traces a launch, it runs, or the error says to wrap it in `custom_op`."""

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import pypto_ops
import pypto_ops.language as pl

pytestmark = pytest.mark.filterwarnings("ignore:Error detected in", "ignore:`torch.jit.trace")
Block = pl.Tensor[[16, 64], pl.DT_FP32]


@pl.jit()
def double(x: Block, out: Block):
    kind = pl.TileType([16, 64], pl.DT_FP32)
    values = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0]).current()
    with pl.section_vector():
        pl.load(values, x, [0, 0])
        pl.add(values, values, values)
        pl.store(out, values, [0, 0])


configured = double[None, 1]


def doubled(x: Tensor) -> Tensor:
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    double(x.contiguous(), out)
    return out


def doubled_by_a_kept_launcher(x):
    out = torch.zeros_like(x)
    configured(x, out)
    return out


op = pypto_ops.custom_op("pypto_tests::doubled")(doubled)
op.register_autograd(lambda ctx, grad: op(grad))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True),
    "export": lambda f, x: torch.export.export(Module(f), (x,)).module(),
    "strict export": lambda f, x: torch.export.export(Module(f), (x,), strict=True).module(),
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "symbolic make_fx": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(Module(f)),
    "jit.trace": lambda f, x: torch.jit.trace(Module(f), x),
    "functionalize": lambda f, x: torch.func.functionalize(f),
    "vmap": lambda f, x: lambda x: torch.vmap(f)(x[None])[0],
}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("function", [doubled, doubled_by_a_kept_launcher])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_bare_launch_is_refused(tracer, function):
    x = torch.ones(16, 64)
    with pytest.raises(Exception, match=r"pypto_ops\.custom_op"):
        TRACERS[tracer](function, x)(x)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_launch_in_an_op_is_traced(tracer):
    x = torch.randn(16, 64)
    traced = TRACERS[tracer](lambda x: op(x), torch.ones(16, 64))
    assert torch.equal(traced(x), 2 * x)


@pytest.mark.parametrize("function", [doubled, doubled_by_a_kept_launcher])
def test_a_launch_runs_at_a_graph_break(function):
    compiled = torch.compile(lambda x: function(x + 1) * 3, backend="aot_eager")
    for x in torch.randn(2, 16, 64):
        assert torch.equal(compiled(x), (x + 1) * 2 * 3)


def test_a_launch_in_a_backward_formula():
    bare = pypto_ops.custom_op("pypto_tests::doubled_with_a_bare_backward")(doubled)
    bare.register_autograd(lambda ctx, grad: doubled(grad))
    x = torch.ones(16, 64, requires_grad=True)
    assert torch.autograd.grad(bare(x).sum(), x)[0].eq(2).all()
    with pytest.raises(Exception, match=r"pypto_ops\.custom_op"):
        torch.compile(lambda x: bare(x), backend="pypto")(x).sum().backward()
    compiled = torch.compile(lambda x: op(x), backend="aot_eager")
    assert torch.autograd.grad(compiled(x).sum(), x)[0].eq(2).all()


def test_a_launch_in_an_autograd_function():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: doubled(grad))

    x = torch.ones(16, 64, requires_grad=True)
    torch.compile(lambda x: Doubled.apply(x) * 3, backend="aot_eager")(x).sum().backward()
    assert x.grad.eq(6).all()


def test_working_out_shapes_is_no_tracing():
    with FakeTensorMode():
        assert doubled(torch.ones(16, 64)).shape == (16, 64)
        assert doubled_by_a_kept_launcher(torch.ones(16, 64)).shape == (16, 64)
    assert doubled(torch.ones(16, 64, device="meta")).is_meta
