import types

import pytest
import torch

from pypto_ops.runtime.fingerprint import fingerprint

HELPERS = """
SLOPE = 1
def other(x): return x + 2
"""
MAIN = """
import functools, numpy, torch, types
config = types.SimpleNamespace(scale='x', unused='y')
DATA = torch.tensor([True]), numpy.array([None is None])
TABLE = {"a": [3]}
class Tiling:
    @staticmethod
    def size(): return 4
@functools.cache
def cached(): return 5
def make(captured):
    def function(x, default=6):
        inner = lambda: helpers.other(x) * helpers.SLOPE
        return inner(), TABLE, Tiling.size(), cached(), captured, activation, function, 7, config.scale, DATA
    return function
activation = torch.relu
function = make(8)
"""


def digest(old="", new=""):
    helpers, main = types.ModuleType("helpers"), types.ModuleType("main")
    main.helpers = helpers
    for module, source in [(helpers, HELPERS), (main, MAIN)]:
        exec(source.replace(old, new), vars(module))
    return fingerprint(main.function)


EDITS = [("relu", "tanh"), ("'x'", "'z'"), ("[True]", "[False]"), ("None is", "None is not")]


@pytest.mark.parametrize("edit", [*((digit, "9") for digit in "12345678"), *EDITS])
def test_an_edit_to_anything_that_is_reached_changes_it(edit):
    assert digest(*edit) != digest()


def test_other_edits_do_not():
    assert digest("TABLE =", "# A remark.\nUNUSED = 0\nTABLE =") == digest()
    assert digest("'y'", "'z'") == digest()


def test_a_strided_tensor_of_one_element():
    first, second = (torch.full((4, 4), value)[:1, 0] for value in (1.0, 2.0))
    assert fingerprint(first) != fingerprint(second)


def test_the_values_of_a_parameter():
    first, second = (torch.nn.Parameter(torch.full((2,), value)) for value in (1.0, 2.0))
    assert fingerprint(first) != fingerprint(second)
