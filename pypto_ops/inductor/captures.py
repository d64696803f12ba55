"""`mode="reduce-overhead"` on an NPU: a graph's launches are captured once and then replayed."""

from __future__ import annotations

import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tag, Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pypto_ops._torch import HigherOrderOperator, OpOverload
from pypto_ops.inductor.graph.memory import written_by
from pypto_ops.inductor.graph.nodes import (
    Unfusable,
    base_of,
    memory_order,
    share_memory,
    tensors_of,
    value_of,
)
from pypto_ops.ir.enums import CoreKind
from pypto_ops.runtime.executor import Layout, View
from pypto_ops.runtime.selection import is_target_forced
from pypto_ops.targets.ascend.device import core_limit, npu

MAX_CAPTURES = 64  # for each graph, since a capture keeps a copy of its arguments and results
_STORAGE_OPS = ("set_", "resize_", "resize_storage_bytes_")
_UNSAFE_TAGS = {Tag.nondeterministic_seeded, Tag.data_dependent_output, Tag.cudagraph_unsafe}


def check_capturable(module: GraphModule) -> None:
    """Raises `Unfusable` if a replay could differ from a run."""
    for node in module.graph.nodes:
        if node.op == "output":
            _check_results(node.all_input_nodes, _written(module))
        elif any(x.device.type != "npu" for x in tensors_of(node)):
            raise Unfusable(f"{node} is not on the NPU")
        elif _is_decided_at_run_time(node):
            raise Unfusable(f"{node} draws random numbers or waits for the device")
        elif _reads_layout(node):
            raise Unfusable(f"{node} depends on memory that a copy of the arguments would not have")
        elif changes_storage(node):
            raise Unfusable(f"{node} gives a tensor other memory")


def changes_storage(node: Node) -> bool:
    """Whether it is one of the ops, other than writes, that AOTAutograd applies to an input."""
    return isinstance(node.target, OpOverload) and node.target._opname in _STORAGE_OPS


def written_inputs(module: GraphModule) -> list[int]:
    """The positions of the inputs that the graph changes in place."""
    bases = _written(module)
    return [i for i, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in bases]


def _written(module: GraphModule) -> set[Node]:
    return {base_of(x) for node in module.graph.nodes for x in written_by(node)}


def _is_decided_at_run_time(node: Node) -> bool:
    if isinstance(node.target, HigherOrderOperator):
        return "auto_functionalized" not in node.target.name()
    is_unsafe = not _UNSAFE_TAGS.isdisjoint(getattr(node.target, "tags", ()))
    return is_unsafe or has_free_unbacked_symbols(tensors_of(node))


def _reads_layout(node: Node) -> bool:
    if node.op != "placeholder":
        is_strided = "as_strided" in str(node.target)
        return is_strided and base_of(node.all_input_nodes[0]).op == "placeholder"
    return any(statically_known_true(step == 0) for x in tensors_of(node) for step in x.stride())


def _check_results(results: Sequence[Node], written: Collection[Node]) -> None:
    """A replay returns copies of the results, which would lose any aliasing or gaps."""
    for node in filter(tensors_of, results):
        base = base_of(node)
        if base.op == "placeholder" and base in written:
            if value_of(base).dtype == value_of(node).dtype:
                continue  # such an input is not copied, so a view of it need not be
        is_shared = any(x is not node and share_memory(x, node) for x in results)
        if is_shared or base.op != "call_function" or memory_order(value_of(node)) is None:
            raise Unfusable(f"the result {node} shares its memory, or has gaps")


def warn_not_captured(reason: Exception) -> None:
    warnings.warn(f"this graph is not captured: {reason}", stacklevel=1)


class GraphedFunction:
    """Captures an NPU graph when it is called twice with the same layouts, and then replays it.

    `fixed` holds the positions of the arguments that are used where they are, and not copied:
    parameters, and whatever the function writes. Each set of their addresses has its own capture.
    """

    def __init__(self, run: Callable[[list[Any]], Any], fixed: Collection[int]):
        self._run, self._fixed = run, frozenset(fixed)
        self._recent: deque[Any] = deque(maxlen=MAX_CAPTURES)
        self._captures: dict[Any, _Capture] = {}  # the one that was used last comes last
        # Replays on one stream run in turn, so their intermediates can share memory.
        self._pools: dict[int, Any] = defaultdict(npu().graph_pool_handle)
        self._lock = threading.Lock()
        self._has_failed = False

    def __call__(self, *args: Any) -> Any:
        if self._has_failed or not _may_replay():
            return self._run(list(args))
        stream = npu().current_stream().stream_id
        key = stream, torch.is_inference_mode_enabled(), *map(self._describe, enumerate(args))
        with self._lock:
            if key not in self._captures:
                if key not in self._recent:
                    self._recent.append(key)
                    return self._run(list(args))
                try:
                    capture = _Capture(self._run, args, self._fixed, self._pools[stream])
                except RuntimeError as error:  # a custom op may wait for the device
                    self._has_failed = True
                    warn_not_captured(error)
                    return self._run(list(args))
                self._captures[key] = capture
                self._evict()
            self._captures[key] = capture = self._captures.pop(key)
            return capture.replay(args)

    def _evict(self) -> None:
        """Each new KV cache has new addresses, so the oldest captures are seldom wanted again."""
        if len(self._captures) > MAX_CAPTURES:
            npu().synchronize()  # the capture may still be replaying
            del self._captures[oldest := next(iter(self._captures))]
            if oldest in self._recent:
                self._recent.remove(oldest)

    def _describe(self, argument: tuple[int, Any]) -> Any:
        position, x = argument
        if not isinstance(x, Tensor):
            return repr(x)
        return x.shape, x.stride(), x.device, position in self._fixed and x.data_ptr()


def _may_replay() -> bool:
    # A capture is made on another stream, which has no limit on cores.
    is_limited = any(map(core_limit, CoreKind))
    return not (is_limited or npu().is_current_stream_capturing() or is_target_forced())


class _Capture:
    def __init__(
        self,
        run: Callable[[list[Any]], Any],
        args: Sequence[Any],
        fixed: Collection[int],
        pool: Any,
    ):
        self._inputs = {
            i: x.new_empty_strided(x.shape, x.stride())
            for i, x in enumerate(args)
            if isinstance(x, Tensor) and i not in fixed
        }
        self._graph = npu().NPUGraph()
        with npu().graph(self._graph, pool):
            results = run([self._inputs.get(i, x) for i, x in enumerate(args)])
        owners = {args[i].untyped_storage(): i for i in fixed if isinstance(args[i], Tensor)}

        def kept(x: Any) -> Any:
            """A view of an argument is made anew each time, or it would keep the argument alive."""
            if not isinstance(x, Tensor) or (i := owners.get(x.untyped_storage())) is None:
                return x
            return View(i, x.storage_offset() - args[i].storage_offset(), Layout.of(x))

        self._results = list(map(kept, results))

    def replay(self, args: Sequence[Any]) -> list[Any]:
        for i, copy in self._inputs.items():
            copy.copy_(args[i])
        self._graph.replay()
        # The next replay overwrites the results.
        copies = {id(x): x.clone() for x in self._results if isinstance(x, Tensor)}
        return [x.of(args) if isinstance(x, View) else copies.get(id(x), x) for x in self._results]
