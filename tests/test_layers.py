"""Imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pypto_ops"
# A part may import those on later lines, and none beside it.
LAYERS = [
    ["cli"],
    ["inductor", "standin"],
    ["ops"],
    ["registry"],
    ["planning", "generate"],
    ["kernels"],
    ["language"],
    ["runtime"],
    ["frontend", "targets", "analysis"],
    ["ir"],
    ["_torch", "errors", "locks"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imports_under(folder):
    files = list(folder.rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    root, *path = (prefix + alias.name).split(".")
                    if root == "pypto_ops":
                        yield file, path


@pytest.mark.parametrize("part", [part for part in DEPTH if part not in ("cli", *LAYERS[-1])])
def test_a_part_imports_only_those_below_it(part):
    for file, path in imports_under(PACKAGE / part):
        assert path and (path[0] == part or DEPTH[path[0]] > DEPTH[part]), (file, path)


def test_no_target_imports_another():
    targets = [folder.parent.name for folder in PACKAGE.glob("targets/*/__init__.py")]
    for name in targets:
        for file, path in imports_under(PACKAGE / "targets" / name):
            assert path[0] != "targets" or path[1] == name or path[1] not in targets, (file, path)
