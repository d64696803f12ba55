"""The engine's includes run one way."""

import graphlib
import re
from collections import Counter

from pypto_ops.targets.compiler import CSRC

HOST = CSRC / "host"
# A folder may include those on later lines, and none beside it.
LAYERS = [
    ["launch"],
    ["ops", "vf", "simt"],
    ["chip"],
    ["gemm", "elementwise", "trace"],
    ["gemm/simd", "gemm/amx", "abi"],
    ["gemm/common"],
    ["base"],
]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}
INCLUDES = {
    str(file.relative_to(HOST)): re.findall(r'#include "(?:host/)?(.*)"', file.read_text())
    for file in HOST.rglob("*")
    if file.is_file()
}


def folder_of(file):
    return file.rpartition("/")[0]


def test_every_file_is_in_a_listed_folder_of_at_most_25():
    counts = Counter(map(folder_of, INCLUDES))
    assert counts.keys() == DEPTH.keys()
    assert max(counts.values()) <= 25


def test_a_folder_includes_only_those_below_it():
    for file, headers in INCLUDES.items():
        for header in headers:
            own, other = folder_of(file), folder_of(header)
            assert header in INCLUDES, (file, header)
            assert own == other or DEPTH[other] > DEPTH[own], (file, header)


def test_no_headers_include_one_another():
    assert set(graphlib.TopologicalSorter(INCLUDES).static_order()) == INCLUDES.keys()
