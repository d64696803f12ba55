"""The functions that a spec's steps may name, and the PyPTO Pro that computes each.

A name here is part of the spec format, so it keeps its meaning in every later release.
"""

from __future__ import annotations

from dataclasses import dataclass

from pypto_ops.kernels.common.functions import VECTOR_OPS

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
COLUMN = "column"  # each element's position in its row
# Tiles that any primitive may use for a moment, with their dtypes.
SHARED_TILES = {"narrow_bf16": "bf16", "narrow_fp16": "fp16", "mask": "bool"}


@dataclass(frozen=True)
class Primitive:
    """`code` has fields for the operands, `out`, scratch `t0` and `t1`, shared tiles, `groups`."""

    # A letter for each. Of reals, t is a tile, c a scalar and e either. Of integers, i is a tile
    # and n a scalar.
    operands: str
    code: str
    in_place: bool = True  # whether `out` may be an operand's tile
    vector_ops: int = 1  # roughly, for choosing a product's tiles
    gives_integers: bool = False

    @property
    def scratch(self) -> list[str]:
        return [name for name in ("t0", "t1") if f"{{{name}}}" in self.code]


def _helper(name: str, scratch: str = "") -> Primitive:
    """A function of `kernels/common/functions.py`."""
    code = f"{name}({{out}}, {{0}}{scratch})"
    return Primitive("t", code, in_place=False, vector_ops=VECTOR_OPS[name])


def _on_integers(operands: str, function: str, gives_integers: bool = True) -> Primitive:
    """A function of `kernels/common/integers.py`."""
    fields = "".join(f"{{{at}}}, " for at in range(len(operands)))
    code = f"{function}({{out}}, {fields}{{groups}})"
    return Primitive(operands, code, gives_integers=gives_integers)


PRIMITIVES = {
    "fill": Primitive("c", "pl.expands({out}, {0})"),
    **{
        name: Primitive("te", f"pl.{name}({{out}}, {{0}}, {{1}})")
        for name in ("add", "sub", "mul", "div", "maximum", "minimum")
    },
    **{
        name: Primitive("t", f"pl.{name}({{out}}, {{0}})")
        for name in ("neg", "abs", "relu", "exp", "log", "sqrt", "rsqrt", "recip")
    },
    # where_lt(a, b, x, y) is `x if a < b else y`.
    **{
        f"where_{name}": Primitive(
            "tete",
            f"pl.{name}({{mask}}, {{0}}, {{1}})\n"
            "pl.select({out}, {mask}, {2}, {3}, {t0})",
        )
        for name in COMPARISONS
    },
    **{
        f"round_{dtype}": Primitive(
            "t",
            f"pl.cast({{narrow_{dtype}}}, {{0}}, mode=pl.RoundMode.CAST_RINT)\n"
            f"pl.cast({{out}}, {{narrow_{dtype}}}, mode=pl.RoundMode.CAST_NONE)",
        )
        for dtype in ("bf16", "fp16")
    },
    "sigmoid": _helper("sigmoid"),
    "gelu": _helper("gelu", ", {out}, {t0}"),
    "log1p": _helper("log1p", ", {t0}, {t1}"),
    "tanh": _helper("tanh", ", {t0}, {t1}, {mask}"),
    "erf": _helper("erf", ", {t0}, {t1}, {mask}"),
    "int_fill": _on_integers("n", "fill_integers"),
    **{f"int_{x}": _on_integers("ii", f"{x}_integers") for x in ("add", "mul", "and", "xor")},
    "int_eq": _on_integers("ii", "equal_integers", gives_integers=False),
    "int_lt": _on_integers("ii", "less_integers", gives_integers=False),
    "int_where": _on_integers("tii", "select_integers"),
    "round_int32": _on_integers("i", "wrap_integers"),
    "to_int": Primitive(
        "t", "pl.cast({out}, {0}, mode=pl.RoundMode.CAST_TRUNC)", gives_integers=True
    ),
    "to_real": Primitive("i", "pl.cast({out}, {0}, mode=pl.RoundMode.CAST_RINT)"),
    COLUMN: Primitive(
        "", "number_columns({out}, place.offsets[3], Width, {groups})", gives_integers=True
    ),
    # These add a chunk, which starts at the column `col`, to a statistic of its rows.
    "row_sum": Primitive("t", "accumulate_sum({out}, {0}, {col})"),
    "row_mean": Primitive("t", "accumulate_sum({out}, {0}, {col})"),
    "row_max": Primitive("t", "accumulate_max({out}, {0}, {t0}, {col})"),
}
# What each reduction does after a row's last chunk.
REDUCTIONS = {
    "row_sum": "finish_sum({out})",
    "row_mean": "finish_mean({out}, band)",
    "row_max": "finish_max({out})",
}
# With a per-row value as the second operand, these need not spread it over a tile first.
ROW_BROADCASTS = {
    "add": "pl.row_expand_add({out}, {0}, {1})",
    **{name: f"pl.expand_{name}({{out}}, {{0}}, {{1}}, dim=0)" for name in ("sub", "mul", "div")},
}
