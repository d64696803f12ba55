import gc
import weakref

import pytest
import torch
from inductor.harness import assert_no_aten_products, profiled

from pypto_ops.inductor import freezing


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(-3, 4, (24, 40)).float())
        self.linear = torch.nn.Linear(40, 70, bias=False)
        self.linear.weight.data = torch.randint(-3, 4, (70, 40)).float()

    def forward(self, x):
        return self.linear((x @ self.weight).relu())


def frozen(layer):
    return torch.compile(layer, backend="pypto", options={"freezing": True})


@torch.no_grad()
def test_each_module_keeps_its_own_weight_as_it_was():
    x = torch.randint(-3, 4, (20, 24)).float()
    for layer in (Layer(), Layer()):
        expected, compiled = layer(x), frozen(layer)
        assert torch.equal(compiled(x), expected)
        layer.weight.zero_()
        layer.linear.weight.zero_()
        result, calls = profiled(compiled, x)
        assert torch.equal(result, expected)
        assert_no_aten_products(calls)
        assert not torch.ops.pypto.matmul(x, layer.weight).any()


@torch.no_grad()
def test_a_weight_that_moves_is_packed_again():
    layer, x = Layer(), torch.randint(-3, 4, (20, 24)).float()
    expected, compiled = layer(x), frozen(layer)
    compiled(x)
    layer.share_memory()
    compiled(x)
    layer.weight.zero_()
    assert torch.equal(compiled(x), expected)


@torch.no_grad()
def test_a_new_parameter_on_the_same_data_is_packed_again():
    layer, x = Layer(), torch.randint(-3, 4, (20, 24)).float()
    compiled, old = frozen(layer), layer.weight
    compiled(x)
    layer.weight = torch.nn.Parameter(old.data.mul_(2))
    assert torch.equal(compiled(x), layer(x))


@torch.no_grad()
def test_modules_take_turns_at_one_graph_and_their_packed_weights_die_with_them():
    layers, x = [Layer(), Layer()], torch.randint(-3, 4, (20, 24)).float()
    for layer in (*layers, layers[1], *layers):
        assert torch.equal(frozen(layer)(x), layer(x))
    (packed,) = (
        known[layer.weight] for known in freezing._packed.values() if layer.weight in known
    )
    packed = weakref.ref(packed.packed)
    del layers[:], layer
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "is_linear", "for_amx"),
    [
        (torch.float32, 24, 768, True, False),
        (torch.float32, 256, 24, True, False),
        (torch.float32, 32, 768, True, True),
        (torch.bfloat16, 32, 768, True, None),
        (torch.bfloat16, 256, 768, False, True),
        (torch.bfloat16, 256, 256, False, None),
        (torch.float32, 257, 768, False, None),
    ],
)
def test_the_form_of_a_weight(dtype, rows, width, is_linear, for_amx, monkeypatch):
    weight = torch.empty(width, 768, dtype=dtype)
    monkeypatch.setattr(freezing, "uses_amx", lambda _: True)
    expected = None if for_amx is None else (is_linear, for_amx)
    assert freezing._form(rows, weight, is_linear) == expected
    monkeypatch.setattr(freezing, "uses_amx", lambda _: False)
    assert freezing._form(rows, weight, is_linear) == (is_linear, False)


def test_nothing_is_frozen_while_training():
    layer, x = Layer(), torch.ones(3, 24)
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    frozen(layer)(x).sum().backward()
    assert torch.equal(layer.weight.grad, expected)
