"""The source tree's rules: imports run one way, and folders are small enough to read."""

import ast
import functools
import glob
import graphlib
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pypto_ops"
MAX_FILES = 25
# A part may import those on later lines, and none beside it.
LAYERS = [
    ["cli"],
    ["inductor", "patching", "standin"],
    ["ops"],
    ["registry"],
    ["generate"],
    ["planning"],
    ["kernels"],
    ["language"],
    ["runtime"],
    ["frontend", "targets", "analysis"],
    ["ir"],
    ["_torch", "errors", "locks"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


@functools.cache
def modules():
    """Each module's syntax tree, by its full name. `glob` follows the link to `kernels/`."""
    files = glob.glob("pypto_ops/**/*.py", root_dir=ROOT, recursive=True)
    names = (file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files)
    trees = (ast.parse((ROOT / file).read_text()) for file in files)
    return dict(zip(names, trees, strict=True))


def imported_names(tree):
    """Includes the imports inside functions, and those that only annotations use."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "these tests cannot follow a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def imports():
    """The modules of ours that each module imports."""

    def module_of(name):
        return name if name in modules() else name.rpartition(".")[0]

    return {
        module: {module_of(x) for x in imported_names(tree) if x.split(".")[0] == "pypto_ops"}
        for module, tree in modules().items()
    }


def is_inside(module, package):
    return f"{module}.".startswith(f"pypto_ops.{package}.")


def imports_leaving(package):
    inside = [module for module in modules() if is_inside(module, package)]
    assert inside
    return [(x, y) for x in inside for y in imports()[x] if not is_inside(y, package)]


def test_every_part_has_a_layer():
    parts = {module.split(".")[1] for module in modules() if "." in module}
    assert parts - {"__main__", "_alias"} == DEPTH.keys()


@pytest.mark.parametrize("part", [part for part in DEPTH if part != "cli"])
def test_a_part_imports_only_those_below_it(part):
    below = [other for other in DEPTH if DEPTH[other] > DEPTH[part]]
    for module, imported in imports_leaving(part):
        assert any(is_inside(imported, other) for other in below), (module, imported)


def test_no_target_imports_another():
    targets = [f"targets.{file.parent.name}" for file in PACKAGE.glob("targets/*/__init__.py")]
    assert len(targets) > 1
    for target in targets:
        for module, imported in imports_leaving(target):
            assert not any(is_inside(imported, other) for other in targets), (module, imported)


def test_no_modules_import_each_other_in_a_circle():
    try:
        graphlib.TopologicalSorter(imports()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def private_torch_names(tree):
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    for name in (*imported_names(tree), *attributes):
        root, *path = name.split(".")
        if root == "torch" and path[:1] != ["ops"] and all(map(str.isidentifier, path)):
            if any(x.startswith("_") and not x.endswith("__") for x in path):
                yield name


def test_private_torch_names_are_used_in_one_package():
    found = {(module, x) for module, tree in modules().items() for x in private_torch_names(tree)}
    allowed = {(module, name) for module, name in found if is_inside(module, "_torch")}
    assert allowed and found == allowed


@pytest.mark.parametrize("top", ["pypto_ops", "kernels", "csrc", "benchmarks"])
def test_no_source_folder_is_crowded(top):
    counts = {
        folder: sum(file.endswith((".py", ".h", ".cpp")) for file in files)
        for folder, _, files in os.walk(ROOT / top)
    }
    assert any(counts.values())
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}
