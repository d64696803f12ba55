"""The cost model against boards, and the library against the roofline. Nothing here is timed."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(
    "words",
    [
        ("launches", "layer_norm", "2048 cubed"),
        pytest.param(
            ("4096 cubed", "fp16", "affine", "rms", "softmax", "copy", "125"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["few", "most"],
)
def test_an_estimate_is_within_a_fifth_of_the_published_time(benchmark, words):
    cases = [x for x in benchmark("boards").published() if any(word in x.work for word in words)]
    assert len(cases) >= len(words)
    for case in cases:
        assert case.estimate() == pytest.approx(case.microseconds, rel=0.2), case.work


@pytest.mark.parametrize(
    ("name", "sizes", "share"),
    [
        ("linear", (128, 32768, 128), 0.75),
        ("decode", (1, 32, 8, 4096), 0.75),
        ("decode", (1, 8, 1, 4096), 0.5),
        pytest.param("linear", (4096, 4096, 4096, "gelu"), 0.934, marks=pytest.mark.slow),
        pytest.param("attention", (28, 1024, False), 0.87, marks=pytest.mark.slow),
        pytest.param("attention", (32, 1024, True), 0.7, marks=pytest.mark.slow),
        pytest.param("rope", (32, 2048), 0.8, marks=pytest.mark.slow),
    ],
)
def test_the_library_is_near_the_roofline_and_never_past_the_chip(benchmark, name, sizes, share):
    case = getattr(benchmark("roofline_cases"), name)(*sizes)
    profile = case.profile()
    assert case.roofline / profile.microseconds >= share
    assert all(launch.roofline <= launch.microseconds for launch in profile.launches)
