"""Huawei's own front end, generator and launcher, with a fake bisheng, on the stand-in device."""

import ctypes
import os
import re
import struct
import sys
from pathlib import Path

import pytest
import torch
from catalog import graphs
from support import FLOATS, assert_matches_eager, randn, to_double
from targets.ascend.chip.conftest import builder  # noqa: F401
from targets.ascend.chip.target import assert_matches_sim, tolerance
from targets.ascend.huawei.board import Board
from targets.ascend.huawei.users_kernel import twice  # before the stand-in puts our alias first

import pypto_ops
from pypto_ops import standin
from pypto_ops.cli import main
from pypto_ops.cli.selftest.compare import problems
from pypto_ops.generate.primitives import PRIMITIVES, REDUCTIONS
from pypto_ops.generate.spec import Input, Output, Spec, Step
from pypto_ops.kernels.pointwise.add import add
from pypto_ops.kernels.tiling.elementwise import ElementwiseTiling
from pypto_ops.language import DT_FP32
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import (
    Layer,
    Operand,
    Sample,
    few_samples,
    layer_sample,
    library_variants,
    vector_ops,
)

huaweis_pypto = sys.modules["pypto"]
standin.install()
sys.modules["pypto"] = huaweis_pypto
torch.npu.Stream._as_parameter_ = property(lambda stream: ctypes.c_void_p(stream.npu_stream))

# Those on reals. `catalog/value_graphs.py` has the ones on integers.
POINTWISE = [
    name
    for name, x in PRIMITIVES.items()
    if name not in REDUCTIONS and not x.gives_integers and "i" not in x.operands
]
SELFTEST_CALLS = [x for op in public_ops() for x in few_samples(op)]


@pytest.fixture(scope="session", autouse=True)
def cann(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("builds"))  # Huawei's compiler writes to ./build
        patch.setenv("PATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("ASCEND_HOME_PATH", os.getcwd())
        patch.setenv("ASCEND_TOOLKIT_HOME", os.getcwd())
        patch.setenv("PYPTOPRO_JIT_ARCH", "a5")
        patch.setenv("PYPTO_ASCEND_COMPILER", "huawei")
        yield


@pytest.fixture
def board(builder, monkeypatch, poisoned_allocations):  # noqa: F811
    return Board(builder, monkeypatch)


@pytest.mark.parametrize("sample", SELFTEST_CALLS, ids=str)
def test_the_selftests_calls(board, sample):
    (problem,) = problems([sample])
    assert not problem, f"{sample}: {problem}"
    assert board.launches


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("graph", graphs.GRAPHS)
def test_generated_kernels(board, graph, dtype):
    args = graphs.inputs(dtype)
    torch.compiler.reset()
    with pypto_ops.target("ascend"):
        result = torch.compile(graph, backend="pypto", dynamic=False)(*(x.to("npu") for x in args))
    assert_matches_eager(result.cpu(), graph(*args), graph(*map(to_double, args)))
    assert board.launches


@pytest.mark.parametrize("product", [None, "fp16"])
@pytest.mark.parametrize("names", [POINTWISE[at::8] for at in range(8)], ids="+".join)
def test_each_primitive_of_generated_kernels(board, names, product):
    first = "p" if product else "x1"
    operands = {"c": ("c0",), "t": (first,), "te": (first, "x0"), "tete": ("x0", "c0", first, "x0")}
    steps = tuple(Step(name, operands[PRIMITIVES[name].operands]) for name in names)
    outputs = tuple(Output(f"v{i}", "fp32", 0) for i in range(len(steps)))
    inputs = (Input("fp32", 0),) * (1 if product else 2)
    spec = Spec(product, inputs, (0.3,), steps, outputs).to_text()
    factors = [(randn(45, 8) * 4).round().half() / 4, (randn(8, 70) * 4).round().half() / 4]
    args = [*(factors if product else [randn(45, 70)]), randn(45, 70)]
    with pypto_ops.target("sim"):
        expected = torch.ops.pypto.fused(args, [], spec)
    with pypto_ops.target("ascend"):
        results = torch.ops.pypto.fused([x.to("npu") for x in args], [], spec)
    assert board.launches
    for name, ours, sims in zip(names, results, expected, strict=True):
        assert_matches_sim(ours.cpu(), sims, tolerance([sims]), name)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


@pytest.mark.time_limit(1200)
@pytest.mark.parametrize("op", public_ops())
def test_every_variant_is_generated_with_the_chips_two_rules(op, monkeypatch):
    board = Board(None, monkeypatch)
    for variant in library_variants([op]):
        args = [zeros(1, dtype=x.dtype) if torch.is_tensor(x) else x for x in variant.args]
        with pypto_ops.target("ascend"):
            variant.launcher(*args)
        source = board.sources.pop()
        sums = re.findall(r"TMATMUL_ACC\(|TMATMUL_MX_IMPL\(([^,]+), \1,", source)
        assert source.count("pipe_barrier(PIPE_M)") == len(sums), variant
        for before in re.split(r"TMOV<.*AccToVecMode", source)[:-1]:
            assert re.search(r"(\w+) = \(\w+ \* 8\);\n.*\n.*SetValidShape\(.*, \1\)", before), (
                variant
            )


def test_the_launch_has_the_stream_the_blocks_and_each_argument(monkeypatch):
    board, stream, x, out = Board(None, monkeypatch), torch.npu.Stream(), zeros(8), zeros(8)
    brackets = {"Width": 32, "Scaled": 1}, dict.fromkeys(["x", "y", "out"], DT_FP32)
    fields = (1, 2, 3, 4, 5, 6, 7, 8, 2**40)
    with pypto_ops.target("ascend"):
        add[(stream, 7, *brackets)](
            x, None, out, 0.1, ElementwiseTiling(*fields[:3], list(fields[3:]))
        )
        with torch.npu.stream(current := torch.npu.Stream()):
            add[(None, 3, *brackets)](
                x, x[:0], out, 0.1, ElementwiseTiling(*fields[:3], list(fields[3:]))
            )
    (given, first), (default, second) = [(x[:2], x[2]) for x in board.launches]
    assert (given, default) == ((7, stream.npu_stream), (3, current.npu_stream))
    alpha = int.from_bytes(struct.pack("f", 0.1), "little")
    assert first[:4] == second[:4] == [x.data_ptr(), 0, out.data_ptr(), alpha]
    assert ctypes.string_at(second[4], 72) == struct.pack("9q", *fields)


@pytest.mark.parametrize(
    "op, shapes",
    [
        ("add", [(0, 5), (5,)]),
        ("matmul", [(3, 0), (0, 5)]),
        ("linear", [(3, 0), (5, 0), (5,)]),
        ("linear", [(1, 1), (1, 1), (1,)]),
        ("linear", [(257, 20), (300, 20), (300,)]),
        ("softmax", [(1, 1)]),
        ("rms_norm", [(0, 8), (8,)]),
        ("layer_norm", [(700, 3), (3,), (3,)]),
        ("attention", [(1, 1, 1, 8), (1, 1, 1, 8), (1, 1, 1, 8)]),
        ("attention", [(1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8)]),
    ],
    ids=str,
)
def test_empty_and_tiny_tensors(board, op, shapes):
    sample = Sample(op, tuple(Operand(shape, torch.float16) for shape in shapes), len(shapes))
    assert list(problems([sample])) == [""]


def check_on_one_block(board, sample):
    """Its rings then go round, and its loop counters, which are unsigned, go past zero."""
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, cube_num=1, vector_num=1)
    with torch.npu.stream(stream):
        assert list(problems([sample])) == [""]
    assert {block_dim for block_dim, _, _ in board.launches} == {1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("op", vector_ops())
def test_one_block_does_all_of_a_vector_op(board, op, dtype):
    check_on_one_block(board, layer_sample(op, Layer(dtype, 67, 1000)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "op, args",
    [
        ("add", [(70, 1000), (1000,), 0.5]),
        ("matmul", [(259, 1030), (1030, 263)]),
        ("linear", [(259, 65), (263, 65), (263,), "gelu", (259, 263)]),
        ("attention", [(1, 2, 300, 40), (1, 1, 130, 40), (1, 1, 130, 40), None, True]),
        ("attention", [(1, 2, 130, 40), (1, 2, 300, 40), (1, 2, 300, 40), None, True]),
        ("attention", [(1, 6, 1, 64), (1, 2, 1201, 64), (1, 2, 1201, 64), (1, 1201), False]),
    ],
    ids=str,
)
def test_one_block_does_all_the_work(board, op, args, dtype):
    operands = tuple(Operand(x, dtype) if type(x) is tuple else x for x in args)
    check_on_one_block(board, Sample(op, operands, len(args)))


@pytest.mark.parametrize(
    "op, shapes, cores",
    [
        ("linear", [(1250, 300), (500, 300), (500,)], 9),  # the last wave's tile is cut
        ("linear", [(9, 9001), (40, 9001), (40,)], 5),
        ("attention", [(1, 6, 1, 64), (1, 2, 3001, 64), (1, 2, 3001, 64)], 7),
        ("softmax", [(2, 50001)], 7),
        ("rope", [(2, 3, 77, 128), (77, 128), (77, 128)], 2),
    ],
    ids=str,
)
def test_work_that_is_split_between_cores(board, op, shapes, cores):
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, cube_num=cores, vector_num=cores)
    sample = Sample(op, tuple(Operand(shape, torch.float16) for shape in shapes), 0)
    with torch.npu.stream(stream):
        assert list(problems([sample])) == [""]
    assert board.launches


@pytest.mark.parametrize("window", [(50, 0), (140, 9)])
def test_attention_with_every_option(board, window):
    """Its windows reach before the first key, where an unsigned counter would wrap."""
    q, k, v = (randn(1, n, length, 40).half() for n, length in [(2, 300), (1, 170), (1, 170)])
    sinks, results = randn(2), []
    for target, device in [("sim", "cpu"), ("ascend", "npu")]:
        torch.manual_seed(0)
        *args, on_device = (x.to(device).requires_grad_() for x in (q, k, v, sinks))
        options = {"window_size": window, "softcap": 3.0, "sinks": on_device, "dropout_p": 0.2}
        with pypto_ops.target(target):
            out = torch.ops.pypto.attention(*args, **options)
            grads = torch.autograd.grad(out, [*args, on_device], out.detach())
        results.append([x.detach().cpu() for x in (out, *grads)])
    for sims, ours in zip(*results, strict=True):
        assert_matches_sim(ours, sims, tolerance([q]), "attention")


def doubled(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    twice[None, x.size(0)](x, out)
    return out


def test_a_users_kernel_in_a_custom_op(board):
    op, x = pypto_ops.custom_op("huawei_test::doubled")(doubled), torch.randn(3, 64)
    assert op(x.to("meta")).is_meta and not board.launches
    compiled = torch.compile(lambda x: op(x), backend="pypto", fullgraph=True, dynamic=True)
    for function in (op, compiled, torch.compile(doubled, backend="pypto")):
        assert torch.equal(function(x.to("npu")).cpu(), 2 * x)
    assert len(board.launches) == 3


def test_what_cannot_take_a_users_kernel_says_why(board, tmp_path, capsys):
    x = zeros(3, 64)
    for context in (pypto_ops.target("sim"), pypto_ops.profile()):
        with context, pytest.raises(pypto_ops.LaunchError, match="sim target cannot run twice"):
            doubled(x)
    for kernel in (twice, twice[None, 3]):
        with pytest.raises(pypto_ops.LaunchError, match="Huawei's pypto_pro made"):
            pypto_ops.emit(kernel, x, x, target="ascend")
    assert not board.launches
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\nfrom targets.ascend.huawei.users_kernel import twice\n"
        "x = torch.zeros(3, 64, device='npu')\ntwice(x, x)\ntorch.ops.pypto.softmax(x)\n"
    )
    assert main(["emit", "--list", str(script)]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("softmax") and "twice is left out" in printed.err
