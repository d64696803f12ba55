import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from support import randn
from torch import Tensor

import pypto_ops.language as pl
from pypto_ops import LaunchError, custom_op


@dataclass
class Tiling:
    size: int


@pl.jit()
def scale_kernel(
    x: pl.Tensor[[pl.DYNAMIC], pl.DT_FP32],
    out: pl.Tensor[[pl.DYNAMIC], pl.DT_FP32],
    factor: pl.DT_FP32,
    tiling: Tiling,
):
    chunk = pl.TileType(shape=[1, 64], dtype=pl.DT_FP32, valid_shape=[-1, -1])
    ring = pl.make_tile_group(type=chunk, addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        for start in pl.range(64 * pl.get_block_idx(), tiling.size, 64 * pl.get_block_num()):
            tile = ring.next()
            pl.set_validshape(tile, [1, pl.min(64, tiling.size - start)])
            pl.load(tile, x, [start])
            pl.mul(tile, tile, factor)
            pl.store(out, tile, [start])


def launch(x, out, factor):
    blocks = torch.sym_min(4, x.numel() // 64 + 1)
    scale_kernel[None, blocks](x.view(-1), out.view(-1), factor, Tiling(x.numel()))


@custom_op("pypto_tests::scale")
def scale(x: Tensor, factor: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch(x.contiguous(), out, factor)
    return out


def save_factor(ctx, inputs, output):
    ctx.factor = inputs[1]


scale.register_autograd(
    lambda ctx, grad: (scale(grad, ctx.factor), None), setup_context=save_factor
)


@custom_op("pypto_tests::scale_into", mutates_args=["out"])
def scale_into(x: Tensor, out: Tensor, factor: float) -> None:
    launch(x, out, factor)


def test_it_is_a_torch_op_with_a_backward_pass():
    x = randn(7, 30).requires_grad_()
    out = torch.ops.pypto_tests.scale(x.t(), 3.0)
    out.sum().backward()
    assert torch.equal(out, x.t() * 3)
    assert torch.equal(x.grad, torch.full_like(x, 3))


def test_opcheck():
    torch.library.opcheck(scale, (randn(7, 30).requires_grad_(), 3.0))
    torch.library.opcheck(scale_into, (randn(100), randn(100), 3.0))


def test_one_graph_serves_all_sizes():
    compiled = torch.compile(lambda x: scale(x, 2.0), backend="pypto", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (70, 5, 1000):
            x = randn(size)
            assert torch.equal(compiled(x), x * 2)


def test_export_with_a_dynamic_size():
    class Model(torch.nn.Module):
        def forward(self, x):
            return scale(x, 2.0) + 1

    program = torch.export.export(Model(), (randn(9),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    x = randn(500)
    assert torch.equal(program.module()(x), x * 2 + 1)


@pytest.mark.parametrize("backend", [None, "pypto"])
def test_mutated_arguments_that_alias(backend):
    def function(base, other):
        before = other.clone()
        scale_into(other, other, 2.0)
        scale_into(base[:100], base[100:], 3.0)
        scale_into(base[100:], base[:100], 5.0)
        return before

    base, other = randn(200), randn(100)
    expected = torch.cat([base[:100] * 3 * 5, base[:100] * 3]), other * 2, other.clone()
    run = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    before = run(base, other)
    assert all(map(torch.equal, (base, other, before), expected))


def test_autograd_notices_a_mutation():
    x, weight = randn(9), randn(9).requires_grad_()
    loss = (x * weight).sum()
    scale_into(x, x, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_users_cache_tag_is_kept():
    with torch.compiler.config.patch(cache_key_tag="mine"):
        tags = set()
        for _ in range(2):
            scale(torch.empty(3, device="meta"), 1.0)
            tags.add(torch.compiler.config.cache_key_tag)
    assert len(tags) == 1 and tags.pop().startswith("mine+")


def test_misuse():
    with pytest.raises(TypeError, match="needs a name"):
        custom_op(launch)
    with pytest.raises(TypeError, match="not the kernel"):
        custom_op("pypto_tests::kernel")(scale_kernel)


SCRIPT = """
import torch
import pypto_ops.language as pl
from pypto_ops import LaunchError, custom_op
from torch._dynamo.utils import counters

@pl.jit()
def kernel(x: pl.Tensor[[8], pl.DT_FP32], out: pl.Tensor[[8], pl.DT_FP32]):
    ring = pl.make_tile_group(type=pl.TileType([1, 8], pl.DT_FP32), addrs=0, mutex_ids=[0])
    with pl.section_vector():
        tile = ring.next()
        pl.load(tile, x, [0])
        pl.mul(tile, tile, {factor})
        pl.store(out, tile, [0])

@custom_op("edited::op")
def op(x: torch.Tensor{extra}) -> torch.Tensor:
    out = x.new_empty({shape})
    kernel(x, out.view(8))
    return out

def slope(grad):
    return grad.new_full([8], {slope})

op.register_autograd(lambda ctx, grad: slope(grad))
x = torch.ones(8, requires_grad=True)
out = torch.compile(op, backend="pypto", fullgraph=True)(x)
out.sum().backward()
hits = counters["aot_autograd"]["autograd_cache_hit"]
print(out.max().item(), list(out.shape), x.grad[0].item(), hits)
"""


@pytest.mark.slow
def test_edits_between_runs_are_not_served_from_a_cache(tmp_path):
    source = {"factor": 2.0, "shape": [8], "slope": 5.0, "extra": ""}
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}

    def run(**edit):
        source.update(edit)
        (tmp_path / "script.py").write_text(SCRIPT.format(**source))
        return subprocess.check_output([sys.executable, tmp_path / "script.py"], env=env, text=True)

    assert run() == "2.0 [8] 5.0 0\n"
    assert run() == "2.0 [8] 5.0 1\n"
    assert run(factor=3.0).startswith("3.0 [8] 5.0")
    assert run(slope=7.0) == "3.0 [8] 7.0 0\n"
    assert run(shape=[2, 4]) == "3.0 [2, 4] 7.0 0\n"
    assert run(extra=", unused: int = 0") == "3.0 [2, 4] 7.0 0\n"


def test_a_tangent_is_refused_and_not_dropped():
    x = randn(8)
    with pytest.raises(LaunchError, match="scale has no forward-mode derivative"):
        torch.func.jvp(lambda x: scale(x, 0.5), (x,), (x,))
