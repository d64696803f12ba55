"""Updates touch only what they write, wherever that cannot be told from eager."""

import itertools
import textwrap

import pytest
import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves

from pypto_ops.inductor.corrections import strides
from pypto_ops.inductor.graph import memory
from pypto_ops.inductor.graph.nodes import graph_modules, share_memory, tensors_of
from pypto_ops.inductor.in_place import write_in_place

aten = torch.ops.aten


@torch.library.custom_op("in_place_test::add", mutates_args=["x"])
def add(x: Tensor, y: Tensor) -> None:
    x.add_(y)


@torch.library.custom_op("in_place_test::spread", mutates_args=["parts", "extra"])
def spread(parts: list[Tensor], extra: Tensor | None, y: Tensor, *, by: int = 2) -> Tensor:
    for part in parts:
        part.add_(y * by)
    return y + 1


@torch.library.custom_op("in_place_test::exchange", mutates_args=["x"])
def exchange(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    old = x.clone()
    x.copy_(y)
    return old, y + 1


spread.register_fake(lambda parts, extra, y, by=2: y + 1)
exchange.register_fake(lambda x, y: (x.clone(), y + 1))

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "with gaps": lambda x: x.repeat(2, 1, 2)[len(x) :, :, x.size(2) :],
}


class CheckedInterpreter(Interpreter):
    """Checks that fake values share memory where real ones do, which later passes rely on."""

    def run_node(self, node):
        result = super().run_node(node)
        for source in node.all_input_nodes:
            if isinstance(result, Tensor) and isinstance(self.env[source], Tensor):
                assert share_memory(node, source) == torch._C._is_alias_of(result, self.env[source])
        assert not (memory.written_by(node) and node.target.namespace == "aten" and node.users)
        return result


def compile_in_place(function, **options):
    graphs = []

    def compile_part(root, inputs):
        for module in graph_modules(root):
            write_in_place(module.graph)
            module.graph.lint()
            module.recompile()
        graphs.append(root.graph)
        return make_boxed_func(lambda *args: CheckedInterpreter(root).run(*args))

    def backend(module, inputs):
        strides.keep_through_writes(module)
        return aot_autograd(
            fw_compiler=compile_part,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


def arguments(layout="contiguous"):
    torch.manual_seed(0)
    return LAYOUTS[layout](torch.randn(5, 6, 4)), torch.randn(2, 4), torch.tensor([3, 1])


def function_of(lines):
    scope = dict(globals())
    exec("def function(x, y, i):\n" + textwrap.indent(lines.replace("; ", "\n"), " "), scope)
    return scope["function"]


def outcome(function, args):
    tensors = [x for x in tree_leaves([function(*args), args]) if x is not None]
    aliases = [torch._C._is_alias_of(*pair) for pair in itertools.combinations(tensors, 2)]
    return tensors, [x.stride() for x in tensors], aliases


def check(lines, layout="contiguous", **options):
    """Compares with eager. Returns the nodes that allocate or overwrite as much memory as x has."""
    function = function_of(lines)
    compiled, graphs = compile_in_place(function, **options)
    torch.testing.assert_close(*(outcome(f, arguments(layout)) for f in (compiled, function)))
    return [
        node
        for node in graphs[0].nodes
        if node.op == "call_function" and not memory.viewed_by(node)
        if node.target is aten.copy_.default or not memory.written_by(node)
        if any(int(x.numel()) >= 120 for x in tensors_of(node))
    ]


IN_PLACE = [
    "x[i] = y[0]; x[:, i - 4] = y; return x.sum(1)",
    "x[1].index_copy_(0, i, y); a = x.sum(); x[2].index_copy_(0, i, y); return a, x[1].sum()",
    "x[0].index_add_(0, i, y, alpha=2); x.index_fill_(1, i, 3.0); x[2, i] += y",
    "x[0].scatter_(0, i[None], y); x[1].scatter_add_(0, i[None], y); x[2].put_(i, y[:, 0])",
    "x[0].masked_scatter_(x[1] > 1, x[2] * 2); x[3].scatter_reduce_(0, i[None], y, 'amax')",
    "x[:, 1:3] += y; x[1, ::3] -= y; x[2].zero_(); x[0, 1] = 3; x[4].fill_(2)",
    "x.transpose(0, 1)[1:3, 0] = y; x.mT[0].t().index_copy_(0, i, y)",
    "a, b = x.chunk(2, 1); a.mul_(2); x.unbind()[1].add_(1); x.diagonal(0, 1, 2).neg_()",
    "x[0] = x[1]; x[:, 1:3] = x[:, :2].clone(); x[i] = x[i - 1]",
    "old = x[0]; new = x.index_put((i - 1,), y[0]); kept = old * 2; x.copy_(new); return kept",
    "x[1, i] = y; return x[1, :2], x.mT",
    "add(x, y[0]); add(x[1], y[1]); add(x[2:4], x[0]); add(x[0, 1:3], y); return x.sum()",
    "return spread([x[0], x[1:3, 2], y], None, y[0].clone(), by=3), exchange(x[4, :2], y)",
]


@pytest.mark.parametrize("lines", IN_PLACE)
def test_an_update_does_not_copy_its_tensor(lines):
    assert check(lines) == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["transposed", "with gaps"])
@pytest.mark.parametrize("lines", IN_PLACE)
def test_other_layouts(lines, layout):
    assert check(lines, layout) == []


@pytest.mark.parametrize("lines", [IN_PLACE[1], "x[1, 1:3] += y; add(x[2], y[0])"])
def test_symbolic_sizes(lines):
    assert check(lines, dynamic=True) == []


def test_views_that_need_a_dense_tensor():
    assert check("x.view(-1, 4)[i] = y; x.as_strided((2, 4), (5, 1), 3).copy_(y)") == []
    assert check("x.view(torch.int32)[0].zero_(); add(x.view(-1)[2:6], y[0])") == []


def test_a_write_through_a_transpose_keeps_the_strides():
    write = "x.mT.index_copy_(0, i, torch.ones(2, 4, 6)); x.view(-1, 4)[0] = 2; return x[1] + 1"
    assert check(write) == []


def test_mutating_ops_on_an_input_that_does_not_start_its_storage():
    assert check("add(x[1, 1:3], y); add(x[3:], y[0]); add(x[:, 2], y[1])", "with gaps") == []


def test_the_older_wrapper_of_mutating_ops():
    with config.patch(enable_auto_functionalized_v2=False):
        assert check("add(x[0, :2], y); return spread([x, y], None, y[0].clone())") == []


def test_an_input_may_start_elsewhere_in_its_storage_than_when_it_was_traced():
    function = function_of("add(x[1, 1:3], y); add(x[2:4], y[0])")
    compiled, graphs = compile_in_place(function)
    _, y, i = arguments()
    for start in (1, 0, 2):
        pools = torch.zeros(3, 5, 6, 4), torch.zeros(3, 5, 6, 4)
        compiled(pools[0][start], y, i), function(pools[1][start], y, i)
        assert torch.equal(*pools)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("lines", "copies"),
    [
        ("a = x * 2; a[i] = y[0]; a[0, :2] = y; add(a[1], y[0]); return a", 1),
        ("a = (x * 2).view(-1, 4); return a.index_copy(0, i, y)", 1),
        ("x[i] = y[0]; x.mul_(2)", 2),
        ("return x.index_put((i,), y[0])", 1),
        ("a = x * 2; b = a.index_put((i,), y[0]); return a.mT, b", 2),
        ("a = x * 2; b = a.slice_scatter(x[:2], 0, 1, 3); return a.sum() + b.sum()", 2),
        ("a = x.index_put((i,), y[0]); b = x.sum(0); x.copy_(a); return b", 2),
        ("a = x.index_put((i,), y[0]); x.copy_(a); return a", 2),
        ("a = x.clone(); x[i] = y[0]; return a", 1),
        ("a = (x[0] * 2).expand(5, 6, 4); return a.index_put((i,), y[0])", 1),
        ("a = x * 2; return a.index_add(0, torch.arange(5).flip(0), a)", 2),
        ("a = (x * 2).mT.index_copy(1, i, x.mT[:, :2]); return a + 1", 3),
        ("x.copy_(x.index_put((i,), y[0]).flip(0))", 2),
    ],
)
def test_old_values_that_are_still_needed(lines, copies):
    assert len(check(lines)) == copies


def test_a_subgraph_does_not_write_to_its_operands():
    put = "lambda x: x.index_put((i,), y[0])"
    check(f"a = x * 2; return torch.cond(i.sum() > 0, {put}, lambda x: x + 1, (a,)) + a")


def test_what_is_saved_for_backward_outlives_the_next_write():
    function = function_of("x[1, 1:3] = y.detach(); return x[1, :2] * y")
    compiled, _ = compile_in_place(function)
    x, y, i = arguments()
    expected = torch.stack([x[1, 0], y[0]])
    result = compiled(x, y.requires_grad_(), i)
    x.zero_()
    result.sum().backward()
    assert torch.equal(y.grad, expected)


def test_the_caller_may_write_to_a_result():
    function = function_of("return (x * y[0]).view(-1, 4).index_fill(0, i, 1.0), y * 2")
    gradients = []
    for f in (compile_in_place(function)[0], function):
        x, y, i = arguments()
        f(x, y.requires_grad_(), i)[0].mul_(2).sum().backward()
        gradients.append(y.grad)
    torch.testing.assert_close(*gradients)
