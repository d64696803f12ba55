import pytest
import torch
from support import randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.define import define
from pypto_ops.registry.op import OPS, Op
from pypto_ops.runtime.plan import Copy, Launch, Plan
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.tally import tally

CPU = torch.device("cpu")
Row = pl.Tensor[[1, pl.DYNAMIC], pl.DT_FP32]


@pytest.fixture
def plan():
    return Plan(target_named("cpu"))


def test_a_plan_is_read_without_running_or_building_anything():
    x, launches = torch.empty(40, 6, device="meta").t(), tally.launches
    plan = make_plan(OPS["softmax"], [x], target_named("ascend"))
    assert [type(step) for step in plan.steps] == [Copy, Launch]
    assert plan.outputs.shape == (6, 40) and tally.launches == launches


def test_copies_and_fills_follow_views_and_the_callers_offset(plan):
    base = randn(5, 4, 6)
    x = plan.add_input(base[0])
    plan.add_outputs(out := torch.empty(3, 4, dtype=torch.float64, device="meta"))
    plan.fill(out, 7)
    plan.copy(out[1:], plan.reshape(x[1:3, 2:].t(), (2, 4)))
    plan.check()
    compiled = plan.compile(CPU)
    for given in base:
        expected = torch.cat([torch.full((1, 4), 7), given[1:3, 2:].t().reshape(2, 4)])
        assert torch.equal(compiled.run([given]), expected.double())


def test_an_aten_op_in_a_plan_is_refused(plan):
    x = plan.add_input(randn(3))
    plan.copy(x, x + 1)
    with pytest.raises(RuntimeError, match=r"plan\.empty"):
        plan.check()
    x.zero_()
    with pytest.raises(RuntimeError, match=r"plan\.fill"):
        plan.check()


def test_an_output_that_is_an_input_is_refused(plan):
    with pytest.raises(RuntimeError, match="must be a new tensor"):
        plan.add_outputs(plan.add_input(randn(3))[1:])


def test_a_planner_refuses_an_output_with_gaps(plan):
    x = plan.add_input(randn(4, 8)[:, :3])
    with pytest.raises(RuntimeError, match="must be dense"):
        elementwise_parts(plan, [x], [x])


@pytest.mark.parametrize(
    ("schema", "message"),
    [("a_(Tensor(a!) x) -> Tensor(a!)", r"returns \(\)"), ("b(*, int n) -> Tensor", "keyword")],
)
def test_a_schema_that_plans_cannot_serve_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        define(Op(schema))


@pl.jit()
def scale(x: Row, out: Row, factor: pl.DT_FP32):
    tile = pl.make_tile_group(type=pl.TileType([1, 64], pl.DT_FP32), depth=1).next()
    with pl.section_vector():
        pl.load(tile, x, [0, 0])
        pl.mul(tile, tile, factor)
        pl.store(out, tile, [0, 0])


@pypto_ops.custom_op("plan_tests::scale")
def scale_op(x: torch.Tensor, factor: float) -> torch.Tensor:
    scale(x, out := torch.empty_like(x), factor)
    return out


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("call", [scale_op._init_fn, scale_op], ids=["kernel", "custom_op"])
def test_a_users_kernel_gets_the_warm_path(call):
    before = tally.plans, tally.native_calls
    for factor in (2.0, 2.0, 2.0, 2.0, 0.0, 0.0, -0.0):
        x = randn(1, 64)
        assert torch.equal(call(x, factor).view(torch.int32), (x * factor).view(torch.int32))
    assert (tally.plans - before[0], tally.native_calls - before[1]) == (3, 2)
