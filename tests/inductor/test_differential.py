"""Random graphs against eager. `differential.py` runs any other range of seeds."""

from pathlib import Path

import pytest
import torch
from inductor.differential import check, default_device
from inductor.harness import run_python
from inductor.random_graphs import LAYER_SEEDS

# Attention with an fp32 bias under autocast, a hidden row, a write to its result, and a tangent
# made inside the graph or outside it.
# A change to `random_graphs.py` gives a seed another graph, so choose these again after one.
CHOSEN = [1034, 478, 627, 743, 23]
ON_STAND_IN = ("-m", "pypto_ops", "run", "--target", "cpu", "-m")


@pytest.mark.parametrize("seed", [*CHOSEN, 2000, 2001])
def test_a_graph(seed):
    if seed == 23 and torch.__version__ >= "2.14":
        pytest.skip("Dynamo refuses an input that has a tangent, whatever the backend")
    check(seed, default_device())


# Rotary embedding, a write to a cache, and products that share an input.
@pytest.mark.parametrize("seed", [LAYER_SEEDS + block for block in (0, 8, 13)])
def test_a_graph_of_a_layer(seed, op_by_op):
    check(seed, default_device())


@pytest.mark.parametrize(
    ("first", "count"),
    [(0, 8), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(0, 200), (LAYER_SEEDS, 30)])],
)
def test_graphs_on_the_stand_in(first, count):
    output = run_python(*ON_STAND_IN, "inductor.differential", first, first + count)
    assert f"0 of {count} graphs differ" in output


@pytest.mark.slow
def test_known_cases_on_the_stand_in():
    cases = Path(__file__).with_name("test_like_eager.py")
    run_python(*ON_STAND_IN, "pytest", "-q", "--show-capture=no", cases)
