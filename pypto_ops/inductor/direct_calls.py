"""Makes the Python that Inductor writes call our CPU ops without the dispatcher.

Right after a product has emptied the caches, that trip costs as much as a small kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from pypto_ops._torch.inductor import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen, V, wrapper
from pypto_ops.registry.calls import entry_point
from pypto_ops.registry.op import OPS


def call_site(name: str) -> Callable[..., Any]:
    """Called by generated code as it is imported, once for each use of an op."""
    record = OPS[name]
    op, direct = record.overload, entry_point(record)
    defaults = list(zip(record.argument_names, record.defaults, strict=True))

    def call(*args: Any, **named: Any) -> Any:
        if named:
            args += tuple(named.get(*default) for default in defaults[len(args) :])
        # The profiler lists only the ops that pass through the dispatcher.
        return op(*args) if profiler._is_profiler_enabled else direct(*args)

    return call


def register(is_our_compile: Callable[[], bool]) -> None:
    def write_call(node: Any, write_line: Callable[[Any], None]) -> None:
        code = V.graph.wrapper_code
        is_plain_python = type(code) is wrapper.PythonWrapperCodegen
        on_cpu = all(x.get_device().type == "cpu" for x in node.inputs)
        if is_our_compile() and is_plain_python and on_cpu:
            name = node.op_overload._opname
            node.python_kernel_name = site = f"pypto_{name.lstrip('_')}_{node.get_name()}"
            code.add_import_once(f"from {__name__} import call_site")
            code.header.writeline(f"{site} = call_site({name!r})")
        write_line(wrapper.ExternKernelAllocLine(code, node))

    for op in OPS.values():
        if op.plan:
            CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op.overload}"] = CustomCodegen(write_call)
