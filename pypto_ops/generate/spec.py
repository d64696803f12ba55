"""The description of a generated kernel, which compiled and exported graphs carry as a string.

The text is JSON with single quotes, because Inductor's C++ wrapper does not escape double ones. It
is stored in users' files, so it has a version, and it is only ever parsed and checked, never run.
`docs/fusion.md` describes the format.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import torch

from pypto_ops.errors import LaunchError
from pypto_ops.generate.primitives import PRIMITIVES, REDUCTIONS

VERSION = 2
FLOAT_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
DTYPE_NAMES = {**FLOAT_NAMES, torch.bool: "bool"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
MAX_TENSORS = 16  # each takes two of a core's 32 mutex ids
MAX_STEPS = 128

PRODUCT = "p"  # the other values are inputs x0, x1..., constants c0... and steps' results v0...
# Shape classes: a value has a number for each element of its frame, or one for each row of it.
FULL, PER_ROW = "full", "row"


class Input(NamedTuple):
    dtype: str
    frame: int  # the shape that it broadcasts to: 0 for the kernel's own, or else a view of that
    shape: str = FULL


class Step(NamedTuple):
    function: str
    operands: tuple[str, ...]


class Output(NamedTuple):
    value: str
    dtype: str
    frame: int
    shape: str = FULL


@dataclasses.dataclass(frozen=True)
class Spec:
    """An expression in fp32 over tensors, constants and, if `product` is its dtype, `a @ b`."""

    product: str | None
    inputs: tuple[Input, ...]
    constants: tuple[float, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    ranks: tuple[int, ...] = ()  # of frames 1, 2...
    order: tuple[int, ...] = ()  # the outputs' axes in memory, unless they are contiguous
    products: int = 1  # with two, `p1` is `a @ b1`, where `b1` follows `b` and has its shape

    @property
    def product_names(self) -> list[str]:
        return [PRODUCT, f"{PRODUCT}1"][: self.products] if self.product else []

    @functools.cached_property
    def tensors(self) -> dict[str, Input | Output]:
        inputs = {f"x{i}": x for i, x in enumerate(self.inputs)}
        return {**inputs, **{f"y{i}": y for i, y in enumerate(self.outputs)}}

    @functools.cached_property
    def reductions(self) -> list[str]:
        return [f"v{i}" for i, step in enumerate(self.steps) if step.function in REDUCTIONS]

    @property
    def works_by_rows(self) -> bool:
        return bool(self.reductions) or any(x.shape == PER_ROW for x in self.tensors.values())

    @functools.cached_property
    def per_row_values(self) -> list[str]:
        """The reductions, the per-row inputs, and the steps that read no full value."""
        if not self.works_by_rows:
            return []
        names = [f"x{i}" for i, x in enumerate(self.inputs) if x.shape == PER_ROW]
        for i, (function, operands) in enumerate(self.steps):
            if function in REDUCTIONS or all(x in names or x.startswith("c") for x in operands):
                names.append(f"v{i}")
        return names

    @property
    def is_bare_product(self) -> bool:
        """Then the cube core can store the result by itself."""
        stored = [x.value for x in self.outputs if x.dtype != "bool"]
        is_alone = len(self.outputs) == self.products == 1
        return not (self.steps or self.inputs) and is_alone and stored == [PRODUCT]

    @property
    def vector_ops(self) -> int:
        """Roughly how many a chunk takes, counting one for each tensor's cast."""
        steps = sum(PRIMITIVES[step.function].vector_ops for step in self.steps)
        return 0 if self.is_bare_product else steps + len(self.inputs) + len(self.outputs)

    def to_text(self) -> str:
        fields = {"version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(fields, separators=(",", ":")).replace('"', "'")

    @classmethod
    def from_text(cls, text: str) -> Spec:
        try:
            fields = json.loads(text.replace("'", '"'))
            # Version 1 has no shape classes, so its tensors take the default, which is FULL.
            if (version := fields["version"]) in (1, VERSION):
                return cls._from_fields(fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise LaunchError(
                f"this is not a valid kernel spec ({error!r}): {text[:200]}"
            ) from None
        raise LaunchError(
            f"this kernel spec has version {version!r}, and this release reads versions 1 "
            f"to {VERSION}: upgrade pypto-ops"
        )

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Spec:
        spec = cls(
            fields["product"],
            tuple(Input(*x) for x in fields["inputs"]),
            tuple(fields["constants"]),
            tuple(Step(function, tuple(operands)) for function, operands in fields["steps"]),
            tuple(Output(*x) for x in fields["outputs"]),
            tuple(fields["ranks"]),
            tuple(fields["order"]),
            fields.get("products", 1),
        )
        spec._check_tensors()
        spec._check_values()
        return spec

    def _check_tensors(self) -> None:
        tensors = self.tensors.values()
        frames = [x.frame for x in tensors]
        if len(tensors) > MAX_TENSORS or not self.outputs:
            raise ValueError(f"it needs an output, and at most {MAX_TENSORS} tensors in all")
        if self.product not in (None, *FLOAT_NAMES.values()):
            raise ValueError(f"a product cannot be {self.product}")
        if type(self.products) is not int or self.products not in (1, 1 + bool(self.product)):
            raise ValueError(f"it cannot have {self.products} products")
        if unknown := [x.dtype for x in tensors if x.dtype not in DTYPES]:
            raise ValueError(f"unknown dtype {unknown[0]}")
        if unknown := [x.shape for x in tensors if x.shape not in (FULL, PER_ROW)]:
            raise ValueError(f"unknown shape class {unknown[0]}")
        if self.works_by_rows and (self.product or self.order):
            raise ValueError("per-row values go with neither a product nor an order")
        if not all(type(n) is int and n >= 0 for n in (*frames, *self.ranks, *self.order)):
            raise ValueError("frames, ranks and axes are natural numbers")
        if max(frames) > len(self.ranks):
            raise ValueError(f"frame {max(frames)} has no rank")
        if not self.product and all(x.frame for x in self.inputs):
            raise ValueError("neither a product nor an input gives frame 0 its shape")
        if self.order and (self.product or self.ranks):
            raise ValueError("an order goes with neither a product nor frames")
        if sorted(self.order) != list(range(len(self.order))):
            raise ValueError("the order is not a permutation")

    def _check_values(self) -> None:
        if len(self.steps) > MAX_STEPS or len(self.constants) > 2 * MAX_STEPS:
            raise ValueError(f"more than {MAX_STEPS} steps or {2 * MAX_STEPS} constants")
        if not all(type(constant) is float for constant in self.constants):
            raise ValueError("constants are floats")
        constants = {f"c{i}" for i in range(len(self.constants))}
        tiles = {f"x{i}" for i in range(len(self.inputs))} | set(self.product_names)
        for i, (function, operands) in enumerate(self.steps):
            if function not in PRIMITIVES:
                raise ValueError(f"unknown function {function}")
            allowed = {"t": tiles, "c": constants, "e": tiles | constants}
            kinds = PRIMITIVES[function].operands
            if len(operands) != len(kinds) or not all(
                name in allowed[kind] for name, kind in zip(operands, kinds, strict=True)
            ):
                raise ValueError(f"{function} cannot take {operands}")
            tiles.add(f"v{i}")
        if unknown := [x.value for x in self.outputs if x.value not in tiles]:
            raise ValueError(f"{unknown[0]} cannot be an output")
        per_row = (y.value for y in self.outputs if y.shape == PER_ROW)
        if full := [name for name in per_row if name not in self.per_row_values]:
            raise ValueError(f"{full[0]} has more than one value for each row")
