"""gemmlowp's 16-bit fixed-point arithmetic, which integer LSTMs are defined by.

Values are int32 that hold int16. A number in Qn has n bits of fraction.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from opslib._core.arrays import Array
from opslib._core.tensor_info import INT32, INT64
from .quantization import fixed_point
from .tracing import Expr, Operand, at_least, at_most, clamp, literal, where

ONE = 2**15 - 1


def saturated(x: Expr) -> Expr:
    return clamp(x, -ONE - 1, ONE)


def shifted(x: Expr, bits: Operand) -> Expr:
    """``x / 2**bits``, rounded to the nearest, with ties away from zero."""
    half = (literal(1, x.dtype) << bits) >> 1
    magnitude = (abs(x) + half) >> bits
    return where(x < 0, -magnitude, magnitude)


def times(a: Expr, b: Operand) -> Expr:
    """The product with a number in Q15."""
    return at_most((a * b + 2**14) >> 15, ONE)


def packed_multipliers(ratios: ArrayLike) -> Array:
    """What `rescaled` takes: each ratio's mantissa above its exponent, in one int64."""
    pairs = map(fixed_point, np.ravel(ratios))
    return np.array([mantissa << 8 | exponent + 32 for mantissa, exponent in pairs], INT64)


def rescaled(x: Expr, multiplier: Expr) -> Expr:
    """An int32 times a ratio, rounded twice, and saturated to a quarter of the range of int32."""
    exponent = (multiplier & 255) - 32
    wide = clamp(x.to(INT64) << at_least(exponent, 0), -(2**31), 2**31 - 1)
    high = (wide * (multiplier >> 8) + 2**30) >> 31
    return clamp(shifted(high, at_least(-exponent, 0)), -(2**29), 2**29).to(INT32)


def _q(value: float, bits: int = 15) -> int:
    return round(value * (1 << bits))


def _exp(a: Expr, bits: int) -> Expr:
    """``exp(a)`` in Q15, for a negative ``a`` with that many bits of fraction."""
    quarter = 1 << bits - 2
    rest = (a & quarter - 1) - quarter
    x = (rest << 15 - bits) + _q(1 / 8)
    square = times(x, x)
    series = times(shifted(times(square, square), 2) + times(square, x), _q(1 / 3)) + square
    middle = _q(math.exp(-1 / 8))
    result = at_most(times(x + shifted(series, 1), middle) + middle, ONE)
    quarters = rest - a
    for power in range(-2, min(15 - bits, 5)):
        is_set = ~(quarters & 1 << bits + power).eq(0)
        result = where(is_set, times(result, _q(math.exp(-(2.0**power)))), result)
    return where(a < -(32 << bits), 0, result) if bits < 10 else result


def _two_over_one_plus(y: Expr) -> Expr:
    """In Q13, by Newton's method."""
    half = (y + ONE + 1) >> 1
    x = times(half, _q(-32 / 17, 13)) + _q(48 / 17, 13)
    for _ in range(3):
        x += saturated(times(x, _q(1, 13) - times(half, x)) << 2)
    return x


def logistic(a: Expr) -> Expr:
    """From Q12 to Q15."""
    upper = at_most(_two_over_one_plus(_exp(-abs(a), 12)) << 1, ONE)
    return where(a.eq(0), _q(0.5), where(a > 0, upper, ONE - upper))


def tanh(a: Expr, bits: int) -> Expr:
    """To Q15. Reading ``a`` with one bit of fraction less doubles it."""
    size = saturated((_two_over_one_plus(_exp(-abs(a), bits - 1)) - _q(1, 13)) << 2)
    return where(a.eq(0), 0, where(a > 0, size, -size))
