"""Turns a spec's steps into vector ops, and lists the tiles that they need."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from pypto_ops.generate.primitives import PRIMITIVES, REDUCTIONS, ROW_BROADCASTS, SHARED_TILES
from pypto_ops.generate.spec import DTYPES, INTEGERS, PER_ROW, SCALAR, Spec

_STATISTIC_LINES = 4  # a statistic's tiles, each of at most one line


class Buffer(NamedTuple):
    name: str
    dtype: str
    slots: int  # two for a tensor's ring, and one for a tile that only vector ops touch
    is_line: bool = False  # whether it has one element for each row, and not for each of a chunk

    @property
    def itemsize(self) -> int:
        return self.slots * DTYPES[self.dtype].itemsize


class Allocation:
    """Gives each full value a tile from when it is computed until its last use.

    Tensor `x0` or `y0` has its chunk in the tile `x0_chunk` or `y0_chunk`. An fp32 input is read
    there, and an fp32 output is computed there. A product is in `value` or `value1`, to be reused.
    A per-row value `v0` is small, so it keeps the tile `v0_row` for the whole band.
    Integers have int64 tiles, `n0` and so on, and a scalar input `x0` is the number `x0_value`.
    """

    def __init__(self, spec: Spec):
        self._spec = spec
        self._scratch: dict[str, str] = {}  # each tile's dtype
        self._words: set[str] = set()  # of all the statements so far
        self._statements: list[str] = []

    @property
    def buffers(self) -> list[Buffer]:
        """The tiles that the statements so far have named, except for per-row values."""
        temporaries = {"t0": "fp32", "t1": "fp32", **SHARED_TILES}
        others = [
            *(Buffer(name, dtype, 1) for name, dtype in SHARED_TILES.items()),
            *(Buffer(f"line_{name}", dtype, 1, True) for name, dtype in temporaries.items()),
        ]
        return [
            *(
                Buffer(name, x.dtype, 2, x.shape == PER_ROW and not self._spec.product)
                for name, x in self._spec.tensors.items()
                if x.shape != SCALAR
            ),
            *(Buffer(name, dtype, 1) for name, dtype in self._scratch.items()),
            *(buffer for buffer in others if buffer.name in self._words),
        ]

    @property
    def bytes_per_element(self) -> int:
        return max(1, sum(x.itemsize for x in self.buffers if not x.is_line))

    @property
    def bytes_per_row(self) -> int:
        spec = self._spec
        lines = sum(1 + (name in spec.integers) for name in spec.per_row_values)
        lines += _STATISTIC_LINES * len(spec.reductions)
        return 4 * lines + sum(x.itemsize for x in self.buffers if x.is_line)

    # The work on a chunk

    def run(
        self, steps: Iterable[int], outputs: Iterable[int], is_segment: bool = False
    ) -> list[str]:
        """Computes these steps for the chunk at `place`, and stores these full outputs.

        A segment is only a part of its rows, so its reductions are left for `finish`.
        """
        spec, steps = self._spec, list(steps)
        self._outputs = {f"y{i}": spec.outputs[i] for i in outputs}
        self._last_use = {name: i for i in steps for name in spec.steps[i].operands}
        self._free = list(self._scratch)[::-1]
        self._tiles = {name: f"value{name[1:]}" for name in spec.product_names}
        computed = {f"v{i}" for i in steps}
        for name in dict.fromkeys(y.value for y in self._outputs.values()):
            if name not in computed:
                self._write_outputs(name)
        for index in steps:
            name = f"v{index}"
            if name in spec.reductions:
                self._reduce(index, "col" if is_segment else "0")
                self._statements += [] if is_segment else [self.finish(name)]
            elif name in spec.per_row_values:
                self._compute_row(index)
            else:
                self._compute(index)
            self._write_outputs(name)
            if name in self._tiles and name not in self._last_use:
                self._release([self._tiles[name]])
        return self._with_transfers(self._outputs, is_line=False)

    def _compute(self, index: int) -> None:
        name, (function, names) = f"v{index}", self._spec.steps[index]
        primitive, per_row = PRIMITIVES[function], self._spec.per_row_values
        code, expanded = primitive.code, []
        if function in ("add", "mul") and names[0] in per_row:
            names = names[::-1]
        if function in ROW_BROADCASTS and names[1] in per_row:
            code = ROW_BROADCASTS[function]
            operands = [self._read(names[0]), f"{names[1]}_row.column"]
        else:
            operands = [self._read(x) for x in names]
            expanded = [tile for x, tile in zip(names, operands, strict=True) if x in per_row]
        dying = self._dying(index) + expanded
        scratch = {field: self._take() for field in primitive.scratch}
        if primitive.in_place:
            self._release(dying[::-1])
        dtype = self._dtype_of(name)
        direct = (y for y, known in self._outputs.items() if known[:2] == (name, dtype))
        out = self._tiles[name] = next((f"{y}_chunk" for y in direct), None) or self._take(dtype)
        shared = {word: word for word in (*SHARED_TILES, "groups")}
        self._statements += code.format(*operands, out=out, **scratch, **shared).splitlines()
        self._release([*scratch.values(), *([] if primitive.in_place else dying)])

    def _reduce(self, index: int, col: str) -> None:
        function, (name,) = self._spec.steps[index]
        primitive, tile = PRIMITIVES[function], self._read(name)
        scratch = {field: self._take() for field in primitive.scratch}
        self._statements.append(
            primitive.code.format(tile, out=f"v{index}_row", col=col, **scratch)
        )
        is_expanded = name in self._spec.per_row_values
        self._release([*scratch.values(), *([tile] if is_expanded else self._dying(index))])

    def finish(self, name: str) -> str:
        function = self._spec.steps[int(name[1:])].function
        return REDUCTIONS[function].format(out=f"{name}_row")

    def _dying(self, index: int) -> list[str]:
        names = dict.fromkeys(self._spec.steps[index].operands)
        return [self._tiles[x] for x in names if x in self._tiles and self._last_use[x] == index]

    def _read(self, name: str) -> str:
        """A narrow input is widened at its first use, and a per-row value is spread at each."""
        if name in self._spec.scalars:
            return _scalar(name)
        wide = self._dtype_of(name)
        if name in self._spec.per_row_values:
            tile = self._take(wide)
            self._statements.append(
                f"spread_integers({tile}, {name}_row.line, Width, groups)"
                if wide == "int64"
                else f"spread({tile}, {name}_row)"
            )
            return tile
        if name in self._spec.spread_inputs and name not in self._tiles:
            self._tiles[name] = self._spread_input(name)
        if name not in self._tiles:
            tile, dtype = f"{name}_chunk", self._spec.tensors[name].dtype
            self._tiles[name] = tile if dtype == wide else self._take(wide)
            if dtype != wide:
                self._convert(self._tiles[name], tile, dtype, "CAST_NONE")
        return self._tiles[name]

    def _spread_input(self, name: str) -> str:
        """Only its chunk's first column has been loaded."""
        out, tmp, dtype = self._take(), self._take(), self._spec.tensors[name].dtype
        narrowed = [out, *(["narrow_fp16"] if dtype == "bool" else [])]
        self._statements += [f"pl.set_validshape({x}, first_column(place).shape)" for x in narrowed]
        self._convert(out, f"{name}_chunk", dtype, "CAST_NONE")
        self._statements.append(f"spread_first_column({out}, row_values, {tmp}, place)")
        self._statements += [f"pl.set_validshape({x}, place.shape)" for x in narrowed[1:]]
        self._release([tmp])
        return out

    def _write_outputs(self, name: str) -> None:
        if not (outputs := {y: known for y, known in self._outputs.items() if known.value == name}):
            return
        tile = self._read(name)
        for y, known in outputs.items():
            if tile != f"{y}_chunk":
                self._convert(f"{y}_chunk", tile, known.dtype, "CAST_RINT")
        self._release([tile] if name in self._spec.per_row_values else [])

    def _dtype_of(self, name: str) -> str:
        return "int64" if name in self._spec.integers else "fp32"

    def _take(self, dtype: str = "fp32") -> str:
        for tile in reversed(self._free):
            if self._scratch.get(tile, "fp32") == dtype:
                self._free.remove(tile)
                return tile
        number = list(self._scratch.values()).count(dtype)
        self._scratch[tile := f"{'t' if dtype == 'fp32' else 'n'}{number}"] = dtype
        return tile

    def _release(self, tiles: list[str]) -> None:
        self._free += [tile for tile in tiles if tile.startswith("value") or tile in self._scratch]

    # The work on a band's per-row values

    def start_band(self) -> list[str]:
        """Reads the per-row inputs. Call it last, since it sets the shape of every line in use."""
        spec, lines = self._spec, ["rows = per_row_place(band)"]
        for name in spec.per_row_values:
            if name in spec.reductions:
                lines.append(f"reset({name}_row, band)")
            elif name in spec.integers:
                lines.append(f"pl.set_validshape({name}_row.line, rows.shape)")
            else:
                lines.append(f"set_rows({name}_row, band)")
            if known := spec.tensors.get(name):
                self._convert(
                    f"{name}_row.line", f"{name}_chunk", known.dtype, "CAST_NONE", "line_"
                )
        loads = self._with_transfers([], is_line=True)
        scratch = (x.name for x in self.buffers if x.is_line and x.slots == 1)
        return [*lines, *(f"pl.set_validshape({name}, rows.shape)" for name in scratch), *loads]

    def compute_rows(self, steps: Iterable[int]) -> list[str]:
        for index in steps:
            self._compute_row(index)
        return self._with_transfers([], is_line=True)

    def write_rows(self) -> list[str]:
        outputs = {f"y{i}": y for i, y in enumerate(self._spec.outputs) if y.shape == PER_ROW}
        for name, y in outputs.items():
            self._convert(f"{name}_chunk", f"{y.value}_row.line", y.dtype, "CAST_RINT", "line_")
        return self._with_transfers(outputs, is_line=True)

    def _compute_row(self, index: int) -> None:
        function, names = self._spec.steps[index]
        operands = (_scalar(x) if x in self._spec.scalars else f"{x}_row.line" for x in names)
        tiles = {tile: f"line_{tile}" for tile in ("t0", "t1", *SHARED_TILES)} | {"groups": "1"}
        code = PRIMITIVES[function].code.format(*operands, out=f"v{index}_row.line", **tiles)
        self._statements += code.splitlines()

    # For both

    def _convert(self, to: str, source: str, dtype: str, mode: str, prefix: str = "") -> None:
        """Between a value and a tensor's `dtype`. Bytes are converted only through fp16."""
        if dtype == "int64" or (dtype in INTEGERS and mode == "CAST_RINT"):
            function = "copy_integers" if dtype == "int64" else "narrow_integers"
            self._statements.append(f"{function}({to}, {source}, {1 if prefix else 'groups'})")
            return
        if dtype == "fp32":
            # Huawei's compiler takes no mutex for a move from a tile that has none.
            self._statements.append(f"pl.mul({to}, {source}, 1.0)")
            return
        path = [source, f"{prefix}narrow_fp16", to] if dtype == "bool" else [source, to]
        self._statements += [
            f"pl.cast({after}, {before}, mode=pl.RoundMode.{mode})"
            for before, after in itertools.pairwise(path)
        ]

    def _with_transfers(self, outputs: Iterable[str], is_line: bool) -> list[str]:
        """Takes the waiting statements. Transfers go around them, so that they are one run."""
        statements, self._statements = self._statements, []
        words = set(re.findall(r"\w+", "\n".join(statements)))
        self._words |= words
        place = "rows" if is_line else "place"
        places = dict.fromkeys(self._spec.spread_inputs, "first_column(place)")
        inputs = [x for x in self._spec.tensors if x.startswith("x") and f"{x}_chunk" in words]
        scratch = [x.name for x in self.buffers if x.name in words and not x.is_line]
        return [
            *(f"{x}_chunk = load({x}_ring, {x}s, {places.get(x, place)})" for x in inputs),
            *(f"{y}_chunk = take({y}_ring, {place})" for y in outputs),
            *(f"pl.set_validshape({name}, place.shape)" for name in scratch),
            *(["groups = count_groups(place.shape, shape[1])"] if "groups" in words else []),
            *statements,
            *(f"pl.store({y}s, {y}_chunk, {place}.offsets)" for y in outputs),
        ]


def _scalar(name: str) -> str:
    return f"{name}_value" if name.startswith("x") else f"tiling.{name}"
