"""Python and the engine each declare some structs and enums. The compiler checks that they agree."""

import ctypes
import enum
import re
import struct

from pypto_ops.ir import dtypes, enums, rules, trace
from pypto_ops.ir.ops import threads
from pypto_ops.runtime import call_site
from pypto_ops.runtime.tally import Tally
from pypto_ops.targets.base import EMPTY_ADDRESS
from pypto_ops.targets.compiler import CSRC
from pypto_ops.targets.host import executable, frozen, printing, runs
from pypto_ops.targets.host.toolchain import host_compiler

SOURCES = ("ops/fused_loop.h", "simt/simt.h", "trace/trace.cpp", "launch/run_plan.cpp")
REFUSED = ("DDR", "UINT4", "FP4", "HF4")  # no tile can have this memory or these dtypes
FAULT_FIELDS = "kind argument site shape_site block message error"
WEIGHT_FIELDS = "data bytes_per_element is_bf16 depth width by_columns is_for_amx packed"
HAZARDS = (
    *("UnorderedLoad", "StrayLoad", "StrayStore", "Overrun", "UnsignedScale", "StrayIndex"),
    *("AbnormalScale", "PartialBlock", "RepeatedIndex"),
)


def trace_rows():
    for row in (trace.Event, trace.Access, trace.Conflict, trace.Hazard, trace.RegisterWork):
        yield f"sizeof({row.__name__}) == {8 * len(row._fields)}"
        for index, field in enumerate(row._fields):
            yield f"offsetof({row.__name__}, {field}) == {8 * index}"


def packed(name, layout, fields):
    """`fields` are in the order in which Python packs or unpacks them."""
    yield f"sizeof({name}) == {layout.size}"
    so_far = ""
    for field, code in zip(fields.split(), re.findall(r"\d*\D", layout.format), strict=True):
        so_far += code
        size = struct.calcsize(code)
        yield f"offsetof({name}, {field}) == {struct.calcsize(so_far) - size}"
        yield f"sizeof({name}::{field}) == {size}"


def declared(name, structure, fields):
    for field in fields:
        yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
        yield f"sizeof({name}::{field}) == {getattr(structure, field).size}"


def structs():
    yield from packed("Fault", executable._FAULT, FAULT_FIELDS)
    yield from packed("FrozenWeight", frozen._RECORD, WEIGHT_FIELDS)
    for name, structure in {"Scalar": printing._Scalar, "Table": executable._Table}.items():
        yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
        yield from declared(name, structure, dict(structure._fields_))
    yield from declared("Tally", Tally, ["launches", "native_calls"])
    yield f"sizeof(Host) == {ctypes.sizeof(executable._HOST)}"
    yield f"sizeof(Addresses) == {len(call_site._ADDRESSES)}"


def tuple_positions():
    for position, field in enumerate(call_site._Entry._fields[:-2]):  # the rest are for Python
        yield f"k{field.title().replace('_', '')} == {position}"
    yield f"kSettingGetters == {len(call_site._TABLE)}"  # a call site puts its entries in front


def numbers():
    yield f"kCoresPerBlock == {trace.CORES_PER_BLOCK}"
    yield f"kControlAtStart == {rules.CONTROL_AT_START}"
    yield f"kEmptyAddress == {EMPTY_ADDRESS}"
    yield f"kMostLoopOperands == {runs._MOST_TILES}"
    for number, kind in enumerate(executable._FAULT_KINDS):
        yield f"int(FaultKind::{kind.title().replace('-', '')}) == {number}"
    for use in ("Read", "Write", "Atomic"):
        yield f"int(Use::{use}) == {getattr(trace, use.upper())}"
    for kind in HAZARDS:
        yield f"Hazard::{kind} == {getattr(trace, re.sub('(?<=.)(?=[A-Z])', '_', kind).upper())}"


def enum_members():
    """Generated code gives these by name, so each has only to exist."""
    text = "".join((CSRC / "host" / file).read_text() for file in ("base/types.h", "simt/simt.h"))
    in_python = vars(dtypes) | vars(enums) | vars(threads)
    for name in set(re.findall(r"enum class (\w+)", text)) - {"FaultKind", "Placement"}:
        assert issubclass(in_python[name], enum.Enum)
        members = [member.name for member in in_python[name] if member.name not in REFUSED]
        yield from (f"int({name}::{member}) >= 0" for member in members)


def test_the_engine_agrees_with_python(tmp_path):
    facts = [*trace_rows(), *structs(), *tuple_positions(), *numbers(), *enum_members()]
    lines = [f'#include "host/{file}"' for file in SOURCES]
    lines += ["using namespace pypto;", *(f"static_assert({fact});" for fact in facts)]
    (source := tmp_path / "mirrors.cpp").write_text("\n".join(lines))
    host_compiler().run(["-std=c++17", "-fsyntax-only", "-I", CSRC, source], timeout=300)
