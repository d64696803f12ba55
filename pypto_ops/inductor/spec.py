"""The description of a generated kernel, which compiled and exported graphs carry as a string.

The text is JSON with single quotes, because Inductor's C++ wrapper does not escape double ones. It
is stored in users' files, so it has a version, and it is only ever parsed and checked, never run.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from pypto_ops.errors import LaunchError

VERSION = 1
DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
FUNCTIONS = ("add", "sub", "mul")
MAX_INPUTS = 8
MAX_STEPS = 64

PRODUCT = 0  # values are numbered: the product, then the inputs, then the steps' results


@dataclass(frozen=True)
class Input:
    """A tensor of the epilogue. If `is_viewed`, it broadcasts against the product's other shape."""

    dtype: str
    is_viewed: bool


@dataclass(frozen=True)
class Step:
    """`function(left, right)`, in fp32. An int is a value's number, and a float is a constant."""

    function: str
    left: int
    right: int | float


@dataclass(frozen=True)
class Spec:
    """`a @ b` in `dtype`, then `steps`. The last value is the result."""

    dtype: str
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    result_dtype: str

    @property
    def constants(self) -> list[float]:
        return [step.right for step in self.steps if isinstance(step.right, float)]

    def to_text(self) -> str:
        fields = {
            "version": VERSION,
            "kind": "gemm",
            "dtype": self.dtype,
            "inputs": [[x.dtype, x.is_viewed] for x in self.inputs],
            "steps": [[step.function, step.left, step.right] for step in self.steps],
            "result_dtype": self.result_dtype,
        }
        return json.dumps(fields, separators=(",", ":")).replace('"', "'")

    @classmethod
    def from_text(cls, text: str) -> Spec:
        try:
            fields = json.loads(text.replace("'", '"'))
            version = fields["version"]
            spec = cls._from_fields(fields) if version == VERSION else None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise LaunchError(
                f"this is not a valid kernel spec ({error!r}): {text[:200]}"
            ) from None
        if spec is None:
            raise LaunchError(
                f"this kernel spec has version {version!r}, and this release reads up to version "
                f"{VERSION}: upgrade pypto-ops"
            )
        return spec

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Spec:
        inputs = tuple(Input(dtype, bool(is_viewed)) for dtype, is_viewed in fields["inputs"])
        steps = tuple(Step(*step) for step in fields["steps"])
        spec = cls(fields["dtype"], inputs, steps, fields["result_dtype"])
        dtypes = {spec.dtype, spec.result_dtype, *(x.dtype for x in inputs)}
        if fields["kind"] != "gemm" or not dtypes <= set(DTYPE_NAMES.values()):
            raise ValueError("unknown kind or dtype")
        if len(inputs) > MAX_INPUTS or len(steps) > MAX_STEPS:
            raise ValueError(f"more than {MAX_INPUTS} inputs or {MAX_STEPS} steps")
        if not steps and (inputs or spec.dtype != spec.result_dtype):
            raise ValueError("an epilogue needs a step")
        for count, step in enumerate(steps, start=1 + len(inputs)):
            numbers = [step.left] if type(step.right) is float else [step.left, step.right]
            if step.function not in FUNCTIONS or not all(
                type(number) is int and 0 <= number < count for number in numbers
            ):
                raise ValueError(f"bad step {step}")
        return spec
