"""Prints the live part of the code as the body of a Triton function."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from pypto_ops.ir.dtypes import FLOATS, INTEGERS, DataType
from pypto_ops.ir.names import Names
from pypto_ops.targets.triton.code import (
    Block,
    Choice,
    If,
    Line,
    Loop,
    Text,
    Value,
    has_product,
    live_parts,
    parts_of,
)
from pypto_ops.targets.triton.cores import BLOCK_IDX
from pypto_ops.targets.triton.steps import Range
from pypto_ops.targets.triton.symbolic import BOOL, INT64, Scalar, linear

TYPES = {
    BOOL: "tl.int1",
    **dict(zip(FLOATS, ("tl.float16", "tl.bfloat16", "tl.float32"), strict=True)),
    **{dtype: f"tl.{dtype.to_string()}" for dtype in INTEGERS},
    DataType.FP8E4M3FN: "tl.float8e4nv",
    DataType.FP8E5M2: "tl.float8e5",
}
_FORMS = {
    "not": "~{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "min": "tl.minimum({}, {})",
    "max": "tl.maximum({}, {})",
    "/": "tl.div_rn({}, {})",
}
# A division may be computed where the source would have skipped it, so it must survive a zero.
_CAREFUL_FORMS = {"//": "quotient({}, {})", "%": "remainder({}, {})"}


def typed(value: Scalar) -> Text | Scalar:
    """Gives a scalar an explicit dtype. A bare literal would take that of the other operand."""
    return Text("tl.full((), {}, {})", value, value.dtype) if value.op == "const" else value


class Printer:
    def __init__(self, hints: dict[Scalar, str], multiples_of_8: set[Scalar]):
        self.names = Names()
        self.inputs: dict[Scalar, str] = {}  # the launch values in use, and their parameters
        self.largest_value = 1
        self._hints, self._multiples_of_8 = hints, multiples_of_8
        self._lines: list[str] = []
        self._visible: ChainMap[Any, str] = ChainMap()
        self._live: set[Any] = set()

    def function_body(self, block: Block) -> list[str]:
        self._live = live_parts(block)
        sizes = (math.prod(x.shape) for x in self._live if isinstance(x, Value))
        self.largest_value = max(sizes, default=1)
        symbols = [x for x in self._live if isinstance(x, Scalar) and x.op == "symbol"]
        for symbol in sorted((x for x in symbols if x.newest == 0), key=_place_in_launch):
            self.inputs[symbol] = self._visible[symbol] = name = self.names.fresh(symbol.data[0])
            hint = " // 8 * 8" if symbol in self._multiples_of_8 else ""
            self._line(f"{name} = tl.cast({name}, {TYPES[symbol.dtype]}){hint}")
        if BLOCK_IDX in self._live:
            self._line(f"{self._declare(BLOCK_IDX)} = tl.program_id(0).to(tl.int64)")
        self._block(block)
        return self._lines or ["    pass"]

    def _line(self, text: str) -> None:
        self._lines.append("    " * len(self._visible.maps) + text)

    def _declare(self, target: Value | Scalar) -> str:
        hint = target.name if isinstance(target, Value) else target.data[0]
        self._visible[target] = self.names.fresh(hint)
        return self._visible[target]

    @contextlib.contextmanager
    def _nested(self, header: str) -> Iterator[None]:
        self._line(header)
        self._visible, count = self._visible.new_child(), len(self._lines)
        yield
        if len(self._lines) == count and header == "else:":
            self._lines.pop()
        elif len(self._lines) == count:
            self._line("pass")
        self._visible = self._visible.parents

    def _block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Loop):
                self._block(statement.prologue)
            if statement not in self._live:
                continue
            if isinstance(statement, Line):
                text = self._text(statement.text)
                self._line(
                    f"{self._declare(statement.target)} = {text}" if statement.target else text
                )
            elif isinstance(statement, If):
                self._if(statement)
            else:
                self._loop(statement)

    def _if(self, branch: If) -> None:
        results = [choice for choice in branch.results if choice[0] in self._live]
        condition = self._text(branch.condition)
        for target, _, _ in results:
            self._declare(target)
        with self._nested(f"if {condition}:"):
            self._block(branch.then)
            self._assign(results, 1)
        with self._nested("else:"):
            self._block(branch.otherwise)
            self._assign(results, 2)

    def _loop(self, loop: Loop) -> None:
        carried, extent = [x for x in loop.carried if x[0] in self._live], loop.extent
        for target, _, _ in carried:
            self._declare(target)
        self._assign(carried, 1)
        self._hoist_divisions(loop.body, loop.first_symbol, set())
        if isinstance(extent, Range):
            bounds = [self._text(x) for x in (extent.start, extent.stop, extent.step)]
            ascends = extent.step.op != "const" or extent.step.data > 0
            if loop.is_entered and ascends and has_product(loop.body):
                # If the loop can be skipped, ptxas waits for each `wgmma` before it starts the
                # next.
                self._line(f"tl.assume({self._text(typed(extent.start))} < {bounds[1]})")
            bounds += [] if loop.may_prefetch else ["num_stages=1"]
            counter = self.names.fresh("i")
            header = f"for {counter} in tl.range({', '.join(bounds)}):"
        else:
            header = f"while ~{self._text(extent)}:"
        with self._nested(header):
            if isinstance(extent, Range):
                self._line(f"{self._declare(extent.counter)} = tl.cast({counter}, tl.int64)")
            self._block(loop.body)
            self._assign(carried, 2)

    def _hoist_divisions(self, parts: Sequence[Any], first_symbol: int, seen: set[Any]) -> None:
        """Hoists loop-invariant divisions. Triton hoists all other arithmetic by itself."""
        for part in parts:
            if part not in self._live or part in seen:
                continue
            seen.add(part)
            if (
                isinstance(part, Scalar)
                and part.op in _CAREFUL_FORMS
                and part.newest < first_symbol
            ):
                self._scalar(part)
            elif isinstance(part, If):
                self._hoist_divisions(part.then + part.otherwise, first_symbol, seen)
            elif isinstance(part, Loop):
                self._hoist_divisions(part.body, first_symbol, seen)
            self._hoist_divisions(parts_of(part), first_symbol, seen)

    def _assign(self, choices: list[Choice], side: int) -> None:
        """A parallel assignment, since one pair's source may be another's target."""
        targets = [self._visible[choice[0]] for choice in choices]
        sources = []
        for choice in choices:
            source = choice[side]
            text = self._text(typed(source) if isinstance(source, Scalar) else source)
            sources.append(self._bound(text, "old") if text in targets else text)
        for target, text in zip(targets, sources, strict=True):
            self._line(f"{target} = {text}")

    def _bound(self, text: str, hint: str) -> str:
        name = self.names.fresh(hint)
        self._line(f"{name} = {text}")
        return name

    def _text(self, part: Any) -> str:
        match part:
            case Value():
                return self._visible[part.root]
            case Scalar():
                return self._scalar(part)
            case DataType():
                return TYPES[part]
            case Text():
                text = part.template.format(*map(self._text, part.operands))
                if part.name and text not in self._visible:
                    self._visible[text] = self._bound(text, part.name)
                return self._visible[text] if part.name else text
        return str(part)

    def _scalar(self, value: Scalar) -> str:
        """A literal or a name."""
        if value.op == "const":
            return _literal(value)
        if value.op != "symbol" and value not in self._visible:
            hint = self._hints.get(value, "is" if value.dtype is BOOL else "n")
            self._visible[value] = self._bound(self._formula(value), hint)
        return self._visible[value]

    def _formula(self, value: Scalar) -> str:
        op, args = value.op, value.args
        if op == "sum":
            return self._sum(*linear(value))
        if op in (">=0", "==0"):
            terms, offset = linear(args[0])
            if op == ">=0" and all(factor < 0 for factor in terms.values()):
                return f"{self._sum({x: -n for x, n in terms.items()}, 0)} <= {offset}"
            return f"{self._sum(terms, 0)} {op[:2]} {-offset}"
        if op == "convert":
            return self._text(Text("{}.to({})", args[0], value.dtype))
        if op == "select":
            return self._text(Text("tl.where({}, {}, {})", args[0], *map(typed, args[1:])))
        form = _FORMS.get(op, f"{{}} {op} {{}}")
        if op in _CAREFUL_FORMS and args[1].op != "const":
            form = _CAREFUL_FORMS[op]
        elif args[0].dtype is INT64 and any(x.op != "const" for x in args):
            return self._text(Text(form, *args))
        return self._text(Text(form, *map(typed, args)))

    def _sum(self, terms: dict[Scalar, int], offset: int) -> str:
        parts = [
            (n, self._scalar(x) + (f" * {abs(n)}" if abs(n) > 1 else "")) for x, n in terms.items()
        ]
        parts += [(offset, str(abs(offset)))] if offset else []
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return text[2:] if text[0] == "+" else f"0 {text}"


def _place_in_launch(symbol: Scalar) -> tuple[int, int]:
    position, part = symbol.data[2:]
    return position, part if isinstance(part, int) else 0


def _literal(value: Scalar) -> str:
    if value.dtype is BOOL:
        return str(bool(value.data))
    if not value.dtype.is_float():
        return str(value.data)
    if value.data == 0 and math.copysign(1, value.data) < 0:
        return "(tl.full((), 0, tl.float32) * -1.0)"  # Triton reads -0.0 as 0.0
    if 0 < abs(value.data) < 2**-126:
        return f"tl.full((), {value.data!r}, tl.float32)"  # and a subnormal as an fp64
    return repr(value.data) if math.isfinite(value.data) else f'float("{value.data}")'
