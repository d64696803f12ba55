"""Python and the engine each declare some structs and enums. The compiler checks that they agree."""

import ctypes
import enum
import re

from pypto_ops.ir import dtypes, enums, rules, trace
from pypto_ops.ir.ops import threads
from pypto_ops.targets.compiler import CSRC
from pypto_ops.targets.host import executable, frozen, printing, runs
from pypto_ops.targets.host.toolchain import host_compiler

HEADERS = ("launch/launch.h", "ops/fused_loop.h", "simt/simt.h")
REFUSED = ("DDR", "UINT4", "FP4", "HF4")  # no tile can have this memory or these dtypes
HAZARDS = (
    *("UnorderedLoad", "StrayLoad", "StrayStore", "Overrun", "UnsignedScale", "StrayIndex"),
    *("AbnormalScale", "PartialBlock", "RepeatedIndex"),
)


def trace_rows():
    for row in (trace.Event, trace.Access, trace.Conflict, trace.Hazard, trace.RegisterWork):
        yield f"sizeof({row.__name__}) == {8 * len(row._fields)}"
        for index, field in enumerate(row._fields):
            yield f"offsetof({row.__name__}, {field}) == {8 * index}"


def structs():
    yield f"sizeof(Fault) == {executable._FAULT.size}"
    yield f"sizeof(Host) == {ctypes.sizeof(executable._HOST)}"
    yield f"sizeof(FrozenWeight) == {frozen._RECORD.size}"
    yield f"sizeof(Scalar) == {ctypes.sizeof(printing._Scalar)}"
    for field, _ in printing._Scalar._fields_:
        yield f"offsetof(Scalar, {field}) == {getattr(printing._Scalar, field).offset}"


def numbers():
    yield f"kCoresPerBlock == {trace.CORES_PER_BLOCK}"
    yield f"kControlAtStart == {rules.CONTROL_AT_START}"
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
    facts = [*trace_rows(), *structs(), *numbers(), *enum_members()]
    lines = [f'#include "host/{header}"' for header in HEADERS]
    lines += ["using namespace pypto;", *(f"static_assert({fact});" for fact in facts)]
    (source := tmp_path / "mirrors.cpp").write_text("\n".join(lines))
    host_compiler().run(["-std=c++17", "-fsyntax-only", "-I", CSRC, source], timeout=300)
