"""Which tile ops can share one loop over a tile's registers."""

from __future__ import annotations

from pypto_ops.ir.fusion.operations import Form, Operand, Operation

_Key = tuple[int, Form]
_MAX_TILES = 24  # of the chip's 32 registers, leaving some for constants
# Later ops can take these results from registers.
_IN_REGISTERS = (Form.WHOLE, Form.BITS)


class Loop:
    """Each iteration loads a register of each source, does all the ops, and then stores."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.stored: list[Operand] = []  # the results that something reads later
        self._loaded: dict[_Key, Operand] = {}
        self._written: dict[_Key, Operation] = {}  # by the last op to write each
        self._inputs: dict[_Key, set[_Key]] = {}  # the loads that each result depends on

    @property
    def loaded(self) -> list[Operand]:
        return list(self._loaded.values())

    @property
    def results(self) -> list[Operand]:
        return [x.result for x in self._written.values()]

    @property
    def comparisons(self) -> list[Operation]:
        return [x for x in self._written.values() if x.result.form is Form.BITS]

    def accepts(self, operation: Operation) -> bool:
        if self.operations and operation.shape != self.operations[0].shape:
            return False
        if len(self._loaded.keys() | self._written.keys()) >= _MAX_TILES:
            return False
        return all(map(self._can_read, operation.reads)) and self._can_write(operation)

    def add(self, operation: Operation) -> None:
        self._loaded |= {x.key: x for x in operation.reads if x.key not in self._written}
        self._inputs[operation.result.key] = self._inputs_of(operation)
        self._written[operation.result.key] = operation
        self.operations.append(operation)

    def _inputs_of(self, operation: Operation) -> set[_Key]:
        return {key for x in operation.reads for key in self._inputs.get(x.key, [x.key])}

    def _can_read(self, source: Operand) -> bool:
        if source.key in self._written:
            return source.form in _IN_REGISTERS
        return source.form is not Form.BITS and not any(
            source.tile.may_overlap(x.tile) for x in self.results
        )

    def _can_write(self, operation: Operation) -> bool:
        out = operation.result
        if out.form is Form.FRACTALS:
            # A block is stored whole, and only a cast is sure to have cleared its unused lanes.
            maker = self._written.get(operation.reads[0].key)
            if not maker or maker.function != "cast":
                return False
        # A store can overtake a load of its bytes, unless it waits for that load's value.
        if out.key in self._loaded and out.key not in self._inputs_of(operation):
            return False
        if out.key in self._written and out.form not in _IN_REGISTERS:
            return False
        others = (*self.loaded, *self.results, *operation.reads)
        return not any(x.tile.may_overlap(out.tile) and x.key != out.key for x in others)
