import platform

import pytest
from targets.ascend.chip.build import Builder
from targets.ascend.chip.target import on_chip


@pytest.fixture(scope="session")
def builder(a5, pto_headers, tmp_path_factory):
    """`a5` skips without the headers or clang."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the host intrinsics need Linux on x86-64")
    return Builder(pto_headers, tmp_path_factory.mktemp("chip"))


@pytest.fixture
def chip(builder):
    with on_chip(builder) as target:
        yield target
