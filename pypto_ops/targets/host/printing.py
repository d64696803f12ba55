"""`printf` on the host. The engine passes the values and Python formats them, so no format is ever
compiled, and the text goes to `sys.stdout`, where a notebook shows it."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.ops.debug import split_format
from pypto_ops.ir.trace import Legend


class _Scalar(ctypes.Structure):
    _fields_ = (("is_real", ctypes.c_bool), ("integer", ctypes.c_int64), ("real", ctypes.c_float))


_failure = threading.local()


def print_callback(legend: Legend) -> Any:
    @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int, ctypes.POINTER(_Scalar))
    def receive(site: int, values: Any) -> bool:
        try:
            _print(legend.sites[site], values)
        except BaseException as error:  # ctypes would swallow it, and Ctrl-C with it
            _failure.error = error
            return False
        return True

    return receive


def raise_print_failure() -> None:
    if error := vars(_failure).pop("error", None):
        raise error


def _print(call: Any, values: Any) -> None:
    plain, fields = split_format(call.args["text"])
    types = [value.type for value in call.args["values"]]
    texts = [_format(field, types[i], values[i]) for i, field in enumerate(fields)]
    print("".join(map(str.__add__, plain, [*texts, ""])), end="")


def _format(field: str, dtype: Any, value: _Scalar) -> str:
    if value.is_real:
        return field % value.real
    if field.endswith("p"):
        return f"%#{field[1:-1]}x" % value.integer
    if field[-1] in "ux" or dtype is DataType.UINT64:
        return field % (value.integer % (1 << max(dtype.get_bit(), 32)))
    return field % value.integer
