"""`torch.ops.pypto._fused_siblings`: calls of `fused` that have one product each, in one launch.

The calls' arguments and results lie end to end, and their specs are the lines of `specs`. No
exported program names this op.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.kinds.siblings import MAX_SIBLINGS, SIZES, Siblings, siblings_of
from pypto_ops.generate.spec import MAX_TENSORS, Spec
from pypto_ops.generate.writer import write_module
from pypto_ops.ops.generated.fused import load_module
from pypto_ops.planning.gemm import share_launch
from pypto_ops.planning.policy.base import GemmProblem
from pypto_ops.registry.define import define
from pypto_ops.registry.op import OPS, Op
from pypto_ops.runtime.plan import Launch, Plan


def can_share_kernel(specs: Sequence[Spec]) -> bool:
    return (
        2 <= len(specs) <= MAX_SIBLINGS
        and all(x.product and x.product == specs[0].product and x.products == 1 for x in specs)
        and sum(len(x.tensors) for x in specs) <= MAX_TENSORS
        and siblings_of(specs).chunk is not None
    )


@functools.cache
def _parse(text: str) -> Siblings:
    specs = [Spec.from_text(line) for line in text.split("\n", MAX_SIBLINGS)]
    if not can_share_kernel(specs):
        raise LaunchError(f"one kernel cannot hold the products of these specs: {text[:200]}")
    return siblings_of(specs)


@functools.cache
def source_of(text: str) -> str:
    """Its first line has each product's formula, in that product's own names."""
    kind = _parse(text)
    formulas = (write_module(kind_of(x)).partition("\n")[0].strip('"') for x in kind.members)
    return '"""' + " | ".join(formulas) + '"""\n' + write_module(kind).partition("\n")[2]


def _calls(args: Sequence[Tensor], sizes: Sequence[int], text: str) -> Iterator[tuple[Any, ...]]:
    """The arguments of `fused` for each product."""
    specs = _parse(text).members
    counts = sum(2 + len(x.inputs) for x in specs), sum(x.size_count for x in specs)
    if (len(args), len(sizes)) != counts:
        raise LaunchError(
            f"this kernel takes {counts[0]} tensors and {counts[1]} sizes, "
            f"got {len(args)} and {len(sizes)}"
        )
    tensors, numbers = iter(args), iter(sizes)
    for spec, line in zip(specs, text.split("\n"), strict=True):
        own = list(itertools.islice(tensors, 2 + len(spec.inputs)))
        yield own, list(itertools.islice(numbers, spec.size_count)), line


def _outputs(args: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
    outputs = OPS["fused"].outputs
    assert outputs
    return [y for call in _calls(args, sizes, text) for y in outputs(*call)]


def _plan(
    plan: Plan, outputs: Sequence[Tensor], args: Sequence[Tensor], sizes: Sequence[int], text: str
) -> None:
    """Plans each call by itself, and then replaces their launches with one, where that can be."""
    plan_alone = OPS["fused"].plan
    assert plan_alone
    kind, results = _parse(text), iter(outputs)
    launches, problems = [], []
    for spec, call in zip(kind.members, _calls(args, sizes, text), strict=True):
        before = len(plan.launches)
        plan_alone(plan, list(itertools.islice(results, len(spec.outputs))), *call)
        if len(plan.launches) == before + 1:  # an empty product has none, and a deep batch several
            launches.append(plan.launches[-1])
            problems.append(_problem(launches[-1], spec))
    kinds = {x._replace(m=0, n=0, vector_ops=0) for x in problems}
    if len(launches) < len(kind.members) or len(kinds) > 1:
        return
    if shared := share_launch(plan, problems, [launch.args[-1] for launch in launches]):
        plan.steps[:] = [step for step in plan.steps if not any(step is x for x in launches)]
        _launch_as_one(plan, text, launches, *shared)


def _problem(launch: Launch, spec: Spec) -> GemmProblem:
    a, tiling, key = launch.args[0], launch.args[-1], launch.launcher.key
    sizes = tiling.outer * tiling.inner, tiling.m, tiling.n, tiling.k
    return GemmProblem(*sizes, a.dtype, spec.vector_ops, bool(key["TransA"]), bool(key["TransB"]))


def _launch_as_one(
    plan: Plan, text: str, launches: list[Launch], block_dim: int, tilings: list[tuple[Any, int]]
) -> None:
    kind, module = _parse(text), load_module(source_of(text))
    operands: list[Tensor] = []
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    key: dict[str, int] = {}
    fields, constants = [], []
    for spec, launch, (tiling, first_block) in zip(kind.members, launches, tilings, strict=True):
        operands += launch.args[:2]
        inputs += launch.args[2 : 2 + len(spec.inputs)]
        outputs += launch.args[2 + len(spec.inputs) : -1]
        fields += [*(getattr(tiling, name) for name in SIZES[:-1]), first_block, tiling.strides]
        constants += [getattr(tiling, f"c{i}") for i in range(len(spec.constants))]
        key |= launch.launcher.key
    tiling = module.Tiling(*fields, *constants)
    plan.launch(getattr(module, kind.name), block_dim, key, *operands, *inputs, *outputs, tiling)


define(Op("_fused_siblings(Tensor[] args, SymInt[] sizes, str specs) -> Tensor[]", _outputs, _plan))
