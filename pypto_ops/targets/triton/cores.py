"""Symbolic execution of a block's cores: their variables, valid shapes and cross-core flags."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from pypto_ops.ir import nodes as n
from pypto_ops.ir.dtypes import size_of
from pypto_ops.ir.enums import CoreKind, CrossCoreSyncMode, owner_of
from pypto_ops.ir.ops.table import is_tile
from pypto_ops.ir.passes.origins import Origins
from pypto_ops.ir.tile_type import initial_valid_shape
from pypto_ops.targets.triton import symbolic
from pypto_ops.targets.triton.facts import Facts, Guards
from pypto_ops.targets.triton.steps import CUBE, FIRST_VECTOR, SECOND_VECTOR, Tensor, Tile, refusal
from pypto_ops.targets.triton.symbolic import BOOL, INT64, ZERO, Scalar, constant, equal, select

BLOCK_IDX = symbolic.symbol("block", INT64, 1)
BLOCK_NUM = symbolic.launch_value("blocks", INT64, -1)  # it follows the kernel's arguments
MAX_INDEXED_ITEMS = 64
_FLAGS_PER_CORE = 16
_INDEX_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": equal,
    "!=": lambda a, b: symbolic.negate(equal(a, b)),
}


class Core:
    """One core. A tile variable holds a slot's number, and a pointer variable a byte offset."""

    def __init__(self, number: int, program: n.Program, origins: Origins):
        self.number, self.program, self.origins = number, program, origins
        self.slots = [(g, i) for g in program.groups for i in range(len(g.addresses) or 1)]
        self.first_slot = {group: slot - i for slot, (group, i) in enumerate(self.slots)}


class Variable(NamedTuple):
    core: Core
    var: n.Var


class Field(NamedTuple):
    """One field of `Tile`, for one slot."""

    core: Core
    slot: int
    name: str


class IndexedField(NamedTuple):
    """A `Field` that was just set through a run-time slot number. It is only a cache."""

    core: Core
    slot: Scalar
    name: str
    candidates: tuple[int, ...]


class Signals(NamedTuple):
    """The key for the number of signals on one flag that are sent and not yet received."""

    sender: int
    receiver: int
    flag: int
    is_between_vectors: bool


Key = Variable | Field | IndexedField | Signals
State = dict[Key, Scalar]


class UnassignedError(Exception):
    """A variable was read that is unassigned on some path."""


def lookup(state: State, key: Key) -> Scalar | None:
    if key in state or isinstance(key, Variable | IndexedField):
        return state.get(key)
    if isinstance(key, Signals):
        return ZERO
    group, index = key.core.slots[key.slot]
    rows, cols = initial_valid_shape(group.type)
    address = group.addresses[index] if group.addresses else 0
    return constant({"rows": rows, "cols": cols, "address": address}.get(key.name, 0))


class Cores:
    def __init__(self, kernel: n.Kernel, guards: Guards):
        self._kernel = kernel
        self.all: list[Core] = []
        for program in kernel.programs:
            vectors = [FIRST_VECTOR, SECOND_VECTOR][: len(kernel.programs)]
            numbers, origins = (
                [CUBE] if program.core is CoreKind.CUBE else vectors,
                Origins(program),
            )
            self.all += [Core(number, program, origins) for number in numbers]
        self.state: State = {}
        self.facts = Facts(guards).assume(BLOCK_IDX >= 0, BLOCK_IDX < BLOCK_NUM, BLOCK_NUM > 0)
        self.names: dict[Scalar, str] = {}

    def assign(self, core: Core, var: n.Var, value: Scalar) -> None:
        self.state[Variable(core, var)] = value
        if var.name != "t" and not is_tile(var):
            self.names.setdefault(value, var.name)

    def operand(self, core: Core, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self.operand(core, item) for item in value)
        if isinstance(value, n.Tensor):
            sizes, strides = self.operand(core, (value.sizes, value.strides))
            position, offset = self._position(core, value.pointer), self.scalar(core, value.pointer)
            return Tensor(position, offset, value.dtype, sizes, strides, value.layout)
        if not isinstance(value, n.Expr):
            return value
        return self._tile(core, value) if is_tile(value) else self.scalar(core, value)

    def scalar(self, core: Core, value: n.Expr) -> Scalar:
        dtype: Any = value.type
        is_pointer = isinstance(dtype, n.PointerType)
        match value:
            case n.Const():
                return constant(value.value, dtype)
            case n.Var():
                if (key := Variable(core, value)) not in self.state:
                    raise UnassignedError(value)
                return self.facts.resolve(self.state[key])
            case n.Param():
                return ZERO if is_pointer else self._launch_value(value, None)
            case n.ArrayItem(array=n.Param() as array):
                return self._item(array, self.scalar(core, value.index))
            case n.Bounded():
                return self.scalar(core, value.index)
            case n.Unary():
                return self._unary(value.operator, self.scalar(core, value.operand))
            case n.Binary():
                left, right = self.scalar(core, value.left), self.scalar(core, value.right)
                return self._binary(value.operator, dtype, left, right)
            case n.Select():
                condition = self.scalar(core, value.condition)
                if (taken := self.facts.ask(condition)) is not None:
                    return self.scalar(core, value.if_true if taken else value.if_false)
                options = (self.scalar(core, x) for x in (value.if_true, value.if_false))
                return select(condition, *options)
            case n.Convert():
                operand = self.scalar(core, value.operand)
                return operand if is_pointer else symbolic.convert(operand, dtype)
            case n.CoreQuery():
                return self._query(core, value.what)
            case n.Advance() if dtype.dtype.get_bit() >= 8:
                step = self.scalar(core, value.elements) * size_of(dtype.dtype)
                return self.scalar(core, value.pointer) + step
            case n.IsNull():
                position = self._position(core, value.pointer)
                name = f"{self._kernel.params[position].name} is none"
                return symbolic.launch_value(name, BOOL, position, symbolic.IS_NONE)
            case n.Slot():
                return self.scalar(core, value.index) + core.first_slot[value.group]
        raise refusal(f"this {type(value).__name__} of {value.type}")

    def _launch_value(self, param: Any, item: int | None) -> Scalar:
        name = param.name.rpartition(".")[2] if "[" not in param.name else param.name
        return symbolic.launch_value(name, param.type, self._kernel.params.index(param), item)

    def _item(self, array: n.Param, index: Scalar) -> Scalar:
        if index.op == "const":
            return self._launch_value(array, index.data)
        assert array.length is not None
        if array.length > MAX_INDEXED_ITEMS:
            raise refusal(f"a run-time index into more than {MAX_INDEXED_ITEMS} TilingData items")
        return _choose(index, {i: self._launch_value(array, i) for i in range(array.length)})

    def _position(self, core: Core, pointer: n.Expr) -> int:
        params: list[Any] = list(core.origins.of(pointer))
        if len(params) != 1:
            raise refusal("a pointer that may come from several parameters")
        return self._kernel.params.index(params[0])

    def _query(self, core: Core, what: str) -> Scalar:
        count = 2 if self._kernel.is_mixed and core.number != CUBE else 1
        index = int(core.number == SECOND_VECTOR)
        answers = {
            "block_idx": BLOCK_IDX * count + index,
            "block_num": BLOCK_NUM,
            "subblock_idx": constant(index),
            "subblock_num": constant(count),
        }
        if what not in answers:
            raise refusal(what)
        return answers[what]

    def _unary(self, symbol: str, value: Scalar) -> Scalar:
        if symbol == "not":
            return symbolic.negate(value)
        if value.dtype is INT64:
            return ZERO - value - (symbol == "~")
        minus_one = constant(-1, value.dtype)
        return symbolic.make("^" if symbol == "~" else "*", value.dtype, value, minus_one)

    def _binary(self, symbol: str, dtype: Any, a: Scalar, b: Scalar) -> Scalar:
        if a.dtype is BOOL and symbol in ("&", "|"):
            return symbolic.both(a, b) if symbol == "&" else symbolic.either(a, b)
        if a.dtype is BOOL and symbol in _INDEX_OPERATORS:
            a, b = symbolic.convert(a, INT64), symbolic.convert(b, INT64)
        if a.dtype is INT64:
            if symbol in _INDEX_OPERATORS:
                return _INDEX_OPERATORS[symbol](a, b)
            if symbol in ("//", "%"):
                return self.facts.divide(symbol, a, b)
            if symbol in ("min", "max"):
                return self.facts.minimum(a, b) if symbol == "min" else self.facts.maximum(a, b)
        return symbolic.make(symbol, dtype, a, b)

    # Tiles

    def _slot(self, core: Core, tile: n.Expr) -> tuple[Scalar, tuple[int, ...]]:
        """The slot's number as a formula, and the values that it can take."""
        slot, groups = self.scalar(core, tile), core.origins.of(tile, through_views=False)
        candidates = tuple(i for i, (group, _) in enumerate(core.slots) if group in groups)
        is_fixed = slot.op == "const" and slot.data in candidates
        return slot, (slot.data,) if is_fixed else candidates

    def _tile(self, core: Core, tile: Any) -> Tile:
        slot, candidates = self._slot(core, tile)

        def field(name: str) -> Scalar:
            options: Any = {i: lookup(self.state, Field(core, i, name)) for i in candidates}
            recent = self.state.get(IndexedField(core, slot, name, candidates))
            return self.facts.resolve(recent or _choose(slot, options))

        address = field("address")
        groups: list[Any] = [g for g in core.program.groups if g in core.origins.of(tile)]
        addresses = tuple(dict.fromkeys(x for group in groups for x in group.addresses))
        if address.op == "const":
            addresses = (address.data,)
        owners: tuple[int, ...] = (CUBE,)
        if owner_of(tile.type.target_memory) is CoreKind.VECTOR:
            owners = (FIRST_VECTOR, SECOND_VECTOR) if core.number == CUBE else (core.number,)
        fields = map(field, ("row", "col", "rows", "cols"))
        return Tile(groups[0].name, tile.type, owners, address, addresses, *fields)

    def _describe(self, core: Core, tile: n.Expr, **fields: Scalar) -> None:
        slot, candidates = self._slot(core, tile)
        for key in list(self.state):
            if (
                isinstance(key, IndexedField)
                and key.core is core
                and set(key.candidates) & {*candidates}
            ):
                del self.state[key]
        for name, value in fields.items():
            if len(candidates) == 1:
                self.state[Field(core, candidates[0], name)] = value
                continue
            self.state[IndexedField(core, slot, name, candidates)] = value
            for i in candidates:
                old: Any = lookup(self.state, Field(core, i, name))
                self.state[Field(core, i, name)] = select(equal(slot, i), value, old)

    def set_validshape(self, core: Core, tile: Any, shape: tuple[n.Expr, ...]) -> None:
        rows, cols = self.operand(core, shape)
        # A kernel that breaks these has no meaning on any target.
        height, width = tile.type.shape
        self.facts = self.facts.assume(rows >= 0, cols >= 0, rows <= height, cols <= width)
        self._describe(core, tile, rows=rows, cols=cols)

    def subview(self, core: Core, view: n.Expr, tile: Any, start: Any, stop: Any) -> None:
        parent = self._tile(core, tile)
        (row, col), (last_row, last_col) = self.operand(core, (start, stop))
        height, width = tile.type.shape
        facts = self.facts = self.facts.assume(row >= 0, col >= 0, row <= height, col <= width)
        self._describe(
            core,
            view,
            address=parent.address,
            row=parent.row + row,
            col=parent.col + col,
            rows=facts.maximum(ZERO, facts.minimum(last_row - row, parent.rows - row)),
            cols=facts.maximum(ZERO, facts.minimum(last_col - col, parent.cols - col)),
        )

    # Flags

    def set_or_wait_flag(self, core: Core, call: n.Op) -> bool:
        """Sets or waits on a cross-core flag. Returns False if the wait may have to block."""
        mode, flag = call.args["sync_mode"], self.scalar(core, call.args["event_id"])
        if mode is CrossCoreSyncMode.INTER_BLOCK:
            raise refusal("a flag between blocks, which a GPU does not run at once")
        if flag.op != "const":
            raise refusal("a cross-core flag whose id is known only at run time")
        which, number = divmod(flag.data, _FLAGS_PER_CORE)
        partners, is_between_vectors = [FIRST_VECTOR, SECOND_VECTOR], False
        if mode is CrossCoreSyncMode.INTER_SUBBLOCK:
            is_between_vectors = True
        elif core.number != CUBE:
            partners = [CUBE]
        elif mode is CrossCoreSyncMode.UNICAST_BLOCK:
            partners = [partners[which]]
        sends = call.definition.name == "set_cross_core"
        pairs = [(core.number, other) if sends else (other, core.number) for other in partners]
        counts = {
            key: self.state.get(key, ZERO) + (1 if sends else -1)
            for key in (Signals(*pair, number, is_between_vectors) for pair in pairs)
        }
        if not sends and not all(self.facts.proves(count >= 0) for count in counts.values()):
            return False
        self.state.update(counts.items())
        return True


def _choose(index: Scalar, options: dict[int, Scalar]) -> Scalar:
    (first, result), *others = options.items()
    if others and result.dtype is INT64 and (step := others[0][1] - result).op == "const":
        if all(value is result + step * (i - first) for i, value in others):
            return result + step * (index - first)
    for i, value in others:
        result = select(equal(index, i), value, result)
    return result
