"""A model on a CPU runs as one plan, and other graphs go through Inductor."""

import copy
import signal

import pytest
import torch
from inductor.harness import run_script
from support import assert_matches_eager
from torch import nn

from pypto_ops.inductor import backend, routes
from pypto_ops.runtime.graph_plan import _Launches


class Encoder(nn.Module):
    def __init__(self, layers=2, width=48, after=lambda x: x):
        super().__init__()
        self.embedding, self.norm, self.after = nn.Embedding(50, width), nn.LayerNorm(width), after
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width) for _ in range(4)) for _ in range(layers)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        for *inner, out in self.layers:
            heads = (f(x).unflatten(-1, (3, -1)).transpose(1, 2) for f in inner)
            mixed = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = self.after(self.norm(x + out(mixed)))
        return x


def with_bias_by_position(x):
    return x + nn.functional.embedding(torch.zeros(2048, dtype=torch.long), x[0, :, :12]).sum()


def tokens(length=19):
    return torch.randint(50, (2, length))


class Chosen(BaseException):
    """Dynamo passes it on."""


def uses_inductor(model, monkeypatch, grad=False, **options):
    def choose(*args):
        raise Chosen(routes.suits_inductor(*args))

    monkeypatch.setattr(backend, "suits_inductor", choose)
    with pytest.raises(Chosen) as chosen, torch.set_grad_enabled(grad):
        torch.compile(model, backend="pypto", **options)(tokens())
    torch.compiler.reset()
    return chosen.value.args[0]


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (Encoder, {}, False),
        (Encoder, {"options": {"freezing": True}}, False),
        (Encoder, {"grad": True}, True),
        (Encoder, {"dynamic": True}, True),
        (Encoder, {"options": {"max_fusion_size": 8}}, True),
        (lambda: Encoder(layers=1), {}, True),
        (lambda: Encoder(after=with_bias_by_position), {}, True),
        (lambda: Encoder().double(), {}, True),
        (lambda: Encoder(after=lambda x: x.cumsum(1).flip(2)), {}, True),
    ],
)
def test_which_graphs_go_through_inductor(make, options, expected, monkeypatch):
    assert uses_inductor(make(), monkeypatch, **options) == expected


def test_a_users_pass_gets_its_graph(monkeypatch):
    with torch._inductor.config.patch(post_grad_custom_post_pass=lambda graph: None):
        assert uses_inductor(Encoder(), monkeypatch)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_a_model_is_one_row_of_launches_and_matches_eager(freezing, monkeypatch):
    model, rows, run = Encoder(), [], _Launches.__call__
    monkeypatch.setattr(_Launches, "__call__", lambda *args: rows.append(run(*args)))
    compiled = torch.compile(model, backend="pypto", options={"freezing": freezing})
    for x in (tokens(), tokens(), tokens()):
        assert_matches_eager(compiled(x), model(x), copy.deepcopy(model).double()(x))
    assert len(rows) == 3


@pytest.mark.parametrize("bad", [-1, 50])
@torch.no_grad()
def test_a_bad_token_is_an_index_error_as_in_eager(bad):
    model, x = Encoder(), tokens()
    compiled = torch.compile(model, backend="pypto")
    expected = compiled(x)
    for run in (model, compiled):
        with pytest.raises(IndexError, match="out of range"):
            run(x.index_fill(1, torch.tensor([7]), bad))
    assert torch.equal(compiled(x), expected)


@pytest.mark.slow
def test_such_a_model_does_not_load_inductors_code_generator(tmp_path):
    script = """
        import sys, torch
        from inductor.test_routes import Encoder, tokens
        with torch.no_grad():
            torch.compile(Encoder(), backend="pypto")(tokens())
        print("torch._inductor.compile_fx" in sys.modules)
    """
    assert run_script(tmp_path, script).strip() == "False"


@pytest.mark.slow
@torch.no_grad()
def test_a_signal_stops_a_row_of_short_launches():
    weight, x = torch.eye(512), torch.ones(512, 512)

    def chain(x, finished):
        for _ in range(600):
            x = x @ weight
        finished.add_(x[:1])

    compiled, finished = torch.compile(chain, backend="pypto"), torch.zeros(1, 512)
    compiled(x, finished)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            compiled(x, finished)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert torch.equal(finished, torch.ones(1, 512))
