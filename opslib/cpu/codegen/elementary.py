"""Elementary functions of float32 vectors. NaN goes through all of them.

The polynomials are minimax fits for relative error, which is noted beside each.
"""

import math
from collections.abc import Sequence

from ..._tensor_info import FLOAT32, INT32
from .session import current_target
from .values import Vec, maximum, minimum, multiply_add, where

# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2: 1.1e-7 of e^r, and 1.4e-8 of e^r - 1.
_EXP = (0.4999923, 0.16667116, 0.041890297, 0.008312521)
_EXPM1 = (0.49999997, 0.16666543, 0.0416672, 0.008366541, 0.0013882526)
# (2 atanh(s) / s - 2) / s^2, in s^2, for s <= 1/3: 4.6e-9.
_ATANH = (0.6666641, 0.40021703, 0.279991, 0.28024676)
# P(Z > x) e^(x^2 / 2) / t, in t = 1 / (1 + 0.35 x), for x <= 13.3: 1.5e-6.
_NORMAL_TAIL = (
    0.13977519,
    0.1369668,
    0.14222291,
    0.012474395,
    0.20475571,
    -0.17910853,
    0.042912822,
)
# tanh(x) / x as a quotient, in x^2, for x <= 8.2: 8.7e-9.
_TANH_ABOVE = (1, 0.13434537, 0.0035595265, 2.1683167e-05, 1.4903168e-08)
_TANH_BELOW = (1, 0.46767867, 0.02611917, 0.00033910462, 8.3963994e-07)

# ln(2) in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
# Adding this leaves a rounded integer, plus the exponent's bias, in a float's low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG_SMALLEST_NORMAL = -87.33654


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    result = Vec.full(coefficients[-1], FLOAT32, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _reduce(x: Vec) -> tuple[Vec, Vec]:
    """Splits ``x`` into ``n ln(2) + r``. Gives bits that end in ``n + 127``, and ``r``."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    if current_target().has_fma:
        # The product is not rounded, and float32's ln(2) happens to be off by only 2e-9.
        return shifted.bits_as(INT32), multiply_add(n, -math.log(2), x)
    return shifted.bits_as(INT32), x - n * _LN2_HIGH - n * _LN2_LOW


def _power_of_two(biased: Vec) -> Vec:
    return (biased << 23).bits_as(FLOAT32)


def exp_nonpositive(x: Vec) -> Vec:
    """Results below 2^-126 are zero: subnormal numbers are very slow on some CPUs."""
    biased, r = _reduce(x)
    result = _polynomial(r, (1, 1, *_EXP)) * _power_of_two(biased)
    return where(x < _LOG_SMALLEST_NORMAL, 0, result)


def exp(x: Vec) -> Vec:
    lowest, highest = (Vec.full(bound, FLOAT32, x.lanes) for bound in (-104, 89))
    biased, r = _reduce(minimum(highest, maximum(lowest, x)))
    # 2^n itself may be out of range when the result is not, so it is applied in two halves.
    n = biased - Vec.full(_ROUNDER, FLOAT32, 1).bits_as(INT32)
    first = n >> 1
    scaled = _polynomial(r, (1, 1, *_EXPM1)) * _power_of_two(first + 127)
    return scaled * _power_of_two(n - first + 127)


def expm1_nonpositive(x: Vec) -> Vec:
    biased, r = _reduce(maximum(Vec.full(-20, FLOAT32, x.lanes), x))
    power = _power_of_two(biased)
    return multiply_add(multiply_add(_polynomial(r, _EXPM1) * r, r, r), power, power - 1)


def _within(x: Vec, bound: float) -> Vec:
    return minimum(Vec.full(bound, FLOAT32, 1), maximum(Vec.full(-bound, FLOAT32, 1), x))


def tanh(x: Vec) -> Vec:
    # Out there the quotient has passed 1, so the result is exactly 1.
    x = _within(x, 9)
    return _within(x * _polynomial(x * x, _TANH_ABOVE) / _polynomial(x * x, _TANH_BELOW), 1)


def log1p_unit(x: Vec) -> Vec:
    """``log(1 + x)`` for ``x`` from 0 to 1."""
    s = x / (x + 2)
    return s * _polynomial(s * s, (2, *_ATANH))


def log_from_one(x: Vec) -> Vec:
    """The logarithm of a finite ``x`` from 1 up."""
    bits = x.bits_as(INT32)
    mantissa = (bits & 0x7FFFFF | 0x3F800000).bits_as(FLOAT32)
    result = multiply_add(((bits >> 23) - 127).to(FLOAT32), math.log(2), log1p_unit(mantissa - 1))
    return where(x.eq(x), result, x)


def normal_tail(x: Vec) -> Vec:
    """The chance that a standard normal variable exceeds a non-negative ``x``."""
    t = 1 / multiply_add(x, 0.35, 1)
    return _polynomial(t, _NORMAL_TAIL) * t * exp_nonpositive(x * x * -0.5)


def strict_maximum(a: Vec, b: Vec) -> Vec:
    """The larger one, and NaN if either is."""
    if a.is_float and not current_target().is_x86:
        return a.intrinsic("maximum", b)
    return _nan_where(a, maximum(a, b))


def strict_minimum(a: Vec, b: Vec) -> Vec:
    if a.is_float and not current_target().is_x86:
        return a.intrinsic("minimum", b)
    return _nan_where(a, minimum(a, b))


def _nan_where(source: Vec, result: Vec) -> Vec:
    if not source.is_float:
        return result
    # All ones is a NaN, so without mask registers this is a bitwise or, not a slower blend.
    return where(source.eq(source), result, Vec.full(-1, INT32, 1).bits_as(FLOAT32))
