"""Sine and cosine as terms, accurate for every fp32 angle.

An angle becomes a fraction of a turn, in units of 2 ** -64, so that integers drop the whole turns
as they wrap. What is left over from the nearest quarter turn goes into Taylor's series.
"""

from __future__ import annotations

import functools
import math
from typing import cast

from pypto_ops.generate import terms
from pypto_ops.generate.terms import Term, add, call, mul, sub
from pypto_ops.inductor.fusion import integers

# It takes about 90 steps. Past this many elements, those outweigh the launch that they save.
MAX_ELEMENTS = 2**18
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # times 2 ** 192
_UNIT = math.tau / 2**64  # in radians
_QUARTER = 2**62
_PLACES = (90, 52, 14, -24)  # the angle is cut into whole multiples of these powers of two


def sine(x: Term, quarters: int = 0) -> Term:
    """Of the angle plus that many quarter turns."""
    turns, rest = _in_turns(x)
    # The remainder is `head + tail` radians, of which `head` is an exact product.
    units = integers.mul(turns, 4)
    leading = terms.rounded(call("to_real", units), "bf16")
    trailing = call("to_real", integers.add(units, call("to_int", mul(leading, 0.5)), -2))
    scale = cast(float, terms.rounded(_UNIT / 4, "bf16"))
    head = mul(leading, scale)
    tail = add(add(mul(leading, _UNIT / 4 - scale), mul(trailing, _UNIT / 4)), rest)
    angle = add(head, tail)
    square = mul(angle, angle)
    near_sine = add(head, add(tail, mul(angle, _series(square, range(3, 10, 2)))))
    near_cosine = add(_series(square, range(2, 11, 2)), 1.0)

    phase = integers.add(turns, _QUARTER // 2 + quarters * _QUARTER)
    size = terms.where(call("int_lt", integers.mul(phase, 2), 0), near_cosine, near_sine)
    result = terms.where(call("int_lt", phase, 0), call("neg", size), size)
    return result if quarters else call("where_eq", x, 0.0, x, result)  # for the sign of zero


def _in_turns(x: Term) -> tuple[Term, Term]:
    """The angle as an integer of units, and the radians that this leaves out."""
    turns: Term = 0
    lost = sub(x, x)  # which is NaN for an infinity
    for place in _PLACES:
        digits = call("to_int", mul(x, 2.0**-place))
        taken = call("to_real", digits)
        whole, fraction = divmod(_TURNS_PER_RADIAN, one := 2 ** (128 - place))
        turns = integers.add(turns, digits, integers.mul(whole, 1))
        lost = add(lost, mul(taken, fraction / one * _UNIT))
        x = sub(x, mul(taken, 2.0**place))
    return turns, add(lost, x)


def _series(square: Term, powers: range) -> Term:
    """The terms of these powers, without the one factor of the angle that odd powers have over."""
    factors = [(-1) ** (power // 2) / math.factorial(power) for power in reversed(powers)]
    first = mul(square, factors[0])
    return functools.reduce(lambda total, x: mul(add(total, x), square), factors[1:], first)
