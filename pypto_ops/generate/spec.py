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
from pypto_ops.generate.primitives import COLUMN, PRIMITIVES, REDUCTIONS

VERSION = 2
FLOAT_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
INTEGER_NAMES = {torch.int32: "int32", torch.int64: "int64"}
INTEGERS = tuple(INTEGER_NAMES.values())
DTYPE_NAMES = {**FLOAT_NAMES, **INTEGER_NAMES, torch.bool: "bool"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
MAX_TENSORS = 16  # each takes two of a core's 32 mutex ids
MAX_STEPS = 128
MAX_RANK = 64
MAX_TEXT = 2**15  # characters, which is twice what the other limits allow

# The other values are inputs x0, x1..., constants c0... and steps' results v0...
PRODUCT = "p"
# In place of a constant, these stand for the next of the numbers that end the op's sizes.
SYMBOLS = ("int", "float")
# Shape classes: a value has a number for each element of its frame, for each row, or for all of it.
FULL, PER_ROW, SCALAR = "full", "row", "scalar"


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
    """An expression over tensors, scalars and, if `product` is its dtype, `a @ b`.

    Each value is either real, and held in fp32, or an integer, and held in 64 bits.
    """

    product: str | None
    inputs: tuple[Input, ...]
    constants: tuple[float | int | str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    ranks: tuple[int, ...] = ()  # of frames 1, 2...
    order: tuple[int, ...] = ()  # the outputs' axes in memory, unless they are contiguous
    products: int = 1  # with two, `p1` is `a @ b1`, where `b1` follows `b` and has its shape

    @property
    def size_count(self) -> int:
        return sum(self.ranks) + sum(x in SYMBOLS for x in self.constants)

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

    @functools.cached_property
    def scalars(self) -> dict[str, bool]:
        """The constants and scalar inputs, each with whether it is an integer."""
        return {
            **{f"c{i}": type(x) is int or x == "int" for i, x in enumerate(self.constants)},
            **{name: x.dtype in INTEGERS for name, x in self.tensors.items() if x.shape == SCALAR},
        }

    @functools.cached_property
    def integers(self) -> set[str]:
        """The names of the tensors and steps that hold integers."""
        names = {name for name, x in self.tensors.items() if x.dtype in INTEGERS}
        steps = (PRIMITIVES[step.function] for step in self.steps)
        return names | {f"v{i}" for i, primitive in enumerate(steps) if primitive.gives_integers}

    @functools.cached_property
    def used_values(self) -> set[str]:
        """An input that is not among them only gives the kernel its shape and device."""
        return {x for step in self.steps for x in step.operands} | {y.value for y in self.outputs}

    @property
    def works_by_rows(self) -> bool:
        has_rows = any(step.function in (COLUMN, *REDUCTIONS) for step in self.steps)
        per_row = [name for name, x in self.tensors.items() if x.shape == PER_ROW]
        return has_rows or per_row != self.spread_inputs

    @property
    def spread_inputs(self) -> list[str]:
        """A product's per-row inputs. Its epilogue spreads each over a chunk as it reads it."""
        return [f"x{i}" for i, x in enumerate(self.inputs) if self.product and x.shape == PER_ROW]

    @functools.cached_property
    def per_row_values(self) -> list[str]:
        """The reductions, the per-row inputs, and the steps that read no full value."""
        if not self.works_by_rows:
            return []
        names = [f"x{i}" for i, x in enumerate(self.inputs) if x.shape == PER_ROW]
        for i, (function, operands) in enumerate(self.steps):
            is_full = function == COLUMN or not {*operands} <= {*names, *self.scalars}
            if function in REDUCTIONS or not is_full:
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
            if len(text) > MAX_TEXT:
                raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_TEXT}")
            fields = json.loads(text.replace("'", '"'))
            if type(fields) is not dict or type(version := fields.pop("version", None)) is not int:
                raise ValueError("it has no version")
            if version <= VERSION:
                return cls._from_fields(fields if version == VERSION else _upgrade(version, fields))
        except (ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if type(error) is RecursionError else str(error)
            raise LaunchError(
                f"this is not a valid kernel spec ({reason[:200]}): {text[:200]}"
            ) from None
        raise LaunchError(
            f"this kernel spec has version {str(version)[:20]}, and this release reads versions 1 "
            f"to {VERSION}: upgrade pypto-ops"
        )

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Spec:
        _check_forms({**_OPTIONAL, **fields}, _FORMS)
        values: dict[str, Any] = {k: tuple(x) if type(x) is list else x for k, x in fields.items()}
        values["inputs"] = tuple(Input(*x) for x in fields["inputs"])
        values["steps"] = tuple(Step(function, tuple(names)) for function, names in fields["steps"])
        values["outputs"] = tuple(Output(*y) for y in fields["outputs"])
        spec = cls(**values)
        spec._check_tensors()
        spec._check_frames()
        spec._check_values()
        return spec

    def _check_tensors(self) -> None:
        tensors = self.tensors.values()
        if len(tensors) > MAX_TENSORS or not self.outputs:
            raise ValueError(f"it needs an output, and at most {MAX_TENSORS} tensors in all")
        if self.product not in (None, *FLOAT_NAMES.values()):
            raise ValueError(f"a product cannot be {self.product}")
        if self.products not in (1, 1 + bool(self.product)):
            raise ValueError(f"it cannot have {self.products} products")
        if unknown := [x.dtype for x in tensors if x.dtype not in DTYPES]:
            raise ValueError(f"unknown dtype {unknown[0]}")
        if unknown := [x.shape for x in tensors if x.shape not in (FULL, PER_ROW, SCALAR)]:
            raise ValueError(f"unknown shape class {unknown[0]}")
        if any(y.shape == SCALAR for y in self.outputs):
            raise ValueError("only an input can be a scalar")
        if self.works_by_rows and (self.product or self.order):
            raise ValueError("work along rows goes with neither a product nor an order")

    def _check_frames(self) -> None:
        frames = [x.frame for x in self.tensors.values()]
        if min(0, *frames, *self.ranks) < 0:
            raise ValueError("frames and ranks are natural numbers")
        if len(self.ranks) > MAX_TENSORS or max((len(self.order), *self.ranks)) > MAX_RANK:
            raise ValueError(f"it has at most {MAX_TENSORS} frames, of at most {MAX_RANK} axes")
        if max(frames) > len(self.ranks):
            raise ValueError(f"frame {max(frames)} has no rank")
        if self.inputs and not self.product and all(x.frame for x in self.inputs):
            raise ValueError("neither a product nor an input gives frame 0 its shape")
        if self.order and (self.product or self.ranks):
            raise ValueError("an order goes with neither a product nor frames")
        if sorted(self.order) != list(range(len(self.order))):
            raise ValueError("the order is not a permutation")

    def _check_values(self) -> None:
        if len(self.steps) > MAX_STEPS or len(self.constants) > 2 * MAX_STEPS:
            raise ValueError(f"more than {MAX_STEPS} steps or {2 * MAX_STEPS} constants")
        if any(type(x) is int and not -(2**63) <= x < 2**63 for x in self.constants):
            raise ValueError("an integer constant does not fit 64 bits")
        if unknown := [x for x in self.constants if type(x) is str and x not in SYMBOLS]:
            raise ValueError(f"a constant cannot be {unknown[0]}")
        if unknown := [step.function for step in self.steps if step.function not in PRIMITIVES]:
            raise ValueError(f"unknown function {unknown[0]}")
        if self.product and self.integers:
            raise ValueError("integers do not go with a product")

        # The letters of `Primitive.operands` that each value so far suits.
        inputs = [f"x{i}" for i in range(len(self.inputs))]
        letters = {x: "i" if x in self.integers else "te" for x in (*inputs, *self.product_names)}
        letters |= {x: "n" if is_integer else "ce" for x, is_integer in self.scalars.items()}
        for i, (function, operands) in enumerate(self.steps):
            needed = PRIMITIVES[function].operands
            if len(operands) != len(needed) or not all(
                letter in letters.get(name, "")
                for name, letter in zip(operands, needed, strict=True)
            ):
                raise ValueError(f"{function} cannot take {operands}")
            letters[f"v{i}"] = "i" if f"v{i}" in self.integers else "te"
        for y in self.outputs:
            if ("i" if y.dtype in INTEGERS else "t") not in letters.get(y.value, ""):
                raise ValueError(f"{y.value} cannot be an output in {y.dtype}")
            if y.shape == PER_ROW and y.value not in self.per_row_values:
                raise ValueError(f"{y.value} has more than one value for each row")


# The JSON of each field. A list stands for any number of its item, and a tuple for just its items.
_FORMS: dict[str, Any] = {
    "product": str | None,
    "inputs": [(str, int, str)],
    "constants": [float | int | str],
    "steps": [(str, [str])],
    "outputs": [(str, str, int, str)],
    "ranks": [int],
    "order": [int],
    "products": int,
}
_OPTIONAL: dict[str, Any] = {"products": 1}
_VERSION_1_FORMS = {name: form for name, form in _FORMS.items() if name not in _OPTIONAL} | {
    "inputs": [(str, int)],
    "constants": [float],
    "outputs": [(str, str, int)],
}


def _upgrade(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no shape classes: all of its tensors are full."""
    if version != 1:
        raise ValueError(f"there is no version {version}")
    _check_forms(fields, _VERSION_1_FORMS)
    return fields | {name: [[*x, FULL] for x in fields[name]] for name in ("inputs", "outputs")}


def _check_forms(fields: dict[str, Any], forms: dict[str, Any]) -> None:
    for name in fields | forms:
        if name not in fields or name not in forms:
            raise ValueError(f"the field {name} is {'missing' if name in forms else 'unknown'}")
        if not _has_form(fields[name], forms[name]):
            raise ValueError(f"the field {name} is malformed")


def _has_form(value: Any, form: Any) -> bool:
    if not isinstance(form, list | tuple):
        return isinstance(value, form) and not isinstance(value, bool)
    if not isinstance(value, list):
        return False
    forms = form * len(value) if isinstance(form, list) else form
    return len(value) == len(forms) and all(map(_has_form, value, forms))
