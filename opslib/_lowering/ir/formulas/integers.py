"""Formulas of plain integers, of any width. All are defined everywhere, even division by 0."""

import math
from collections.abc import Callable

import numpy as np

from opslib.ops.elementwise import Fused, clamp_range, fused_form
from .quantization import code_limits
from .tracing import Expr, at_least, at_most, clamp, setting, where


def _is_signed(x: Expr) -> bool:
    return x.dtype.kind == "i"


def _negatable(x: Expr) -> Expr:
    """The nearest value whose negative fits the type."""
    return at_least(x, -code_limits(x.dtype)[1]) if _is_signed(x) else x & 0


def _magnitude(x: Expr) -> Expr:
    return abs(_negatable(x)) if _is_signed(x) else x


def _square(x: Expr) -> Expr:
    highest = code_limits(x.dtype)[1]
    return where(_magnitude(x) > math.isqrt(highest), highest, x * x)


_FUNCTIONS: dict[object, Callable[[Expr], Expr]] = {
    "abs": _magnitude,
    "square": _square,
    "neg": lambda x: -_negatable(x),
    "sign": lambda x: clamp(x, -1 if _is_signed(x) else 0, 1),
}


def activate(x: Expr, fused: Fused) -> Expr:
    """The activation of an integer, which saturates."""
    if (activation := fused_form(fused)) is None:
        return x
    if (bounds := clamp_range(activation)) is None:
        return _FUNCTIONS[activation.function](x)
    lowest, highest = code_limits(x.dtype)
    return clamp(x, *(setting(round(min(max(b, lowest), highest)), x.dtype) for b in bounds))


def _divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, rounded toward zero, and the remainder. Both are 0 if ``b`` is 0."""
    # Dividing by 0 traps, as may dividing by -1. For these two, multiplying gives the quotient.
    traps = b.eq(0) | b.eq(-1) if _is_signed(b) else b.eq(0)
    divisor = where(traps, 1, b)
    quotient = a.apply("quotient", divisor)
    return where(traps, -a & b, quotient), a - quotient * divisor


def _rounded_up(remainder: Expr, b: Expr) -> Expr:
    return ~remainder.eq(0) & ((remainder ^ b) < 0)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    quotient, remainder = _divided(a, b)
    return quotient - _rounded_up(remainder, b).to(a.dtype) if _is_signed(a) else quotient


def _modulo(a: Expr, b: Expr) -> Expr:
    remainder = _divided(a, b)[1]
    return remainder + where(_rounded_up(remainder, b), b, 0) if _is_signed(a) else remainder


def _power(base: Expr, exponent: Expr) -> Expr:
    if not _is_signed(base):
        return base.apply("integer_power", exponent)
    # 1 and -1 are their own reciprocals. Any other reciprocal truncates to zero.
    inverts = exponent < 0
    power = base.apply("integer_power", where(inverts, exponent & 1, exponent))
    return where(inverts & ~abs(base).eq(1), 0, power)


def _unsigned(count: Expr) -> Expr:
    """A shift count as unsigned, so that a negative one is treated as too large."""
    return count.bits_as(np.dtype(f"u{count.dtype.itemsize}"))


def _shift_left(x: Expr, count: Expr) -> Expr:
    return where(_unsigned(count) < 8 * x.dtype.itemsize, x << count, 0)


def _shift_right(x: Expr, count: Expr) -> Expr:
    bits = 8 * x.dtype.itemsize
    if _is_signed(x):
        return x >> at_most(_unsigned(count), bits - 1).bits_as(x.dtype)
    return where(count < bits, x >> count, 0)


# The kinds of `Binary` that are not computed as for floats.
BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "div": _floor_divide,
    "trunc_div": lambda a, b: _divided(a, b)[0],
    "mod": _modulo,
    "fmod": lambda a, b: _divided(a, b)[1],
    "pow": _power,
    "and": Expr.__and__,
    "or": Expr.__or__,
    "xor": Expr.__xor__,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
