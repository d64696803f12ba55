"""Joins the specs of products, so that one kernel computes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from pypto_ops.generate.spec import PRODUCT, Spec, Step


def append(base: Spec, spec: Spec, given: dict[str, str]) -> Spec:
    """Numbers the values and frames of `spec` on from those of `base`.

    `given` has new names for its product, or for inputs, which are then no longer read.
    """
    kept = {f"x{i}": x for i, x in enumerate(spec.inputs) if f"x{i}" not in given}
    names = {PRODUCT: PRODUCT, **given}
    names |= {name: f"x{i}" for i, name in enumerate(kept, len(base.inputs))}
    names |= {f"c{i}": f"c{len(base.constants) + i}" for i in range(len(spec.constants))}
    names |= {f"v{i}": f"v{len(base.steps) + i}" for i in range(len(spec.steps))}

    def frame(number: int) -> int:
        return number and len(base.ranks) + number

    steps = (Step(x.function, tuple(names[name] for name in x.operands)) for x in spec.steps)
    outputs = (y._replace(value=names[y.value], frame=frame(y.frame)) for y in spec.outputs)
    return dataclasses.replace(
        base,
        inputs=(*base.inputs, *(x._replace(frame=frame(x.frame)) for x in kept.values())),
        constants=base.constants + spec.constants,
        steps=(*base.steps, *steps),
        outputs=(*base.outputs, *outputs),
        ranks=base.ranks + spec.ranks,
    )


def pair(first: Spec, second: Spec, feeds: dict[int, int], stored: Collection[int]) -> Spec:
    """A spec of two products, where `feeds` maps inputs of `second` to outputs of `first`.

    Only the `stored` outputs of `first` are kept. `second` sees values that are rounded as if they
    had been stored, so the results are those of two launches.
    """
    steps, given = list(first.steps), {PRODUCT: f"{PRODUCT}1"}
    for index, source in feeds.items():
        value, dtype = first.outputs[source][:2]
        if dtype in ("bf16", "fp16"):
            steps.append(Step(f"round_{dtype}", (value,)))
            value = f"v{len(steps) - 1}"
        given[f"x{index}"] = value
    outputs = tuple(y for i, y in enumerate(first.outputs) if i in stored)
    base = dataclasses.replace(first, steps=tuple(steps), outputs=outputs, products=2)
    return append(base, second, given)
