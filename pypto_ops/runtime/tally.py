"""Counts for the whole process, which `pypto-ops run` and the tests read."""

import ctypes


class Tally(ctypes.Structure):
    """A C struct, because `run_plan.cpp` adds to the first two fields."""

    _fields_ = (
        ("launches", ctypes.c_int64),
        ("native_calls", ctypes.c_int64),  # calls that the host engine ran without Python
        ("plans", ctypes.c_int64),  # calls that had to be planned
        ("findings", ctypes.c_int64),
    )


tally = Tally()
