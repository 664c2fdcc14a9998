"""Elementary functions of float32 vectors. NaN goes through all of them.

The polynomials are minimax fits for relative error, which is noted beside each.
"""

import math
from collections.abc import Sequence

from opslib._core.tensor_info import FLOAT32, FLOAT64, INT32, INT64
from opslib._lowering.ir.formulas.activations import GAUSSIAN_GAIN
from .control import Var, loop_while, when
from .session import current_target
from .values import Vec, maximum, minimum, multiply_add, unify, where

# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2: 1.1e-7 of e^r, and 1.4e-8 of e^r - 1.
_EXP = (0.4999923, 0.16667116, 0.041890297, 0.008312521)
_EXPM1 = (0.49999997, 0.16666543, 0.0416672, 0.008366541, 0.0013882526)
# `GAUSSIAN_GAIN` times 2^r, for |r| <= 1/2: 2.6e-6.
_GAINED_EXP2 = (GAUSSIAN_GAIN, 72.42575, 25.103958, 5.8429747, 1)
# (2 atanh(s) / s - 2) / s^2, in s^2, for s <= 1/3: 4.6e-9.
_ATANH = (0.6666641, 0.40021703, 0.279991, 0.28024676)
# (log(1 + f) - f) / f^2, for 1 + f within a factor of sqrt(2) from 1: 3e-8 of log(1 + f).
_LOG = (
    -0.4999999,
    0.3333395,
    -0.25001755,
    0.19962071,
    -0.16570503,
    0.14917988,
    -0.14307572,
    0.08734867,
)
# tanh(x) / x as a quotient, in x^2, for x <= 8.2: 1.3e-8.
_TANH_ABOVE = (1, 0.1343447, 0.0035594436, 2.1681682e-05, 2**-26)
_TANH_BELOW = (1, 0.46767798, 0.026118863, 0.00033909047, 8.3955445e-07)
# Taylor series for float64: of log2((1 + s) / (1 - s)) / s in s^2, and of 2^r. Both within 3e-10.
_LOG2_SERIES = tuple(2 / math.log(2) / (2 * n + 1) for n in range(6))
_EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(9))

# ln(2) in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
# Adding this leaves a rounded integer, plus the exponent's bias, in a float's low bits.
_ROUNDER = 1.5 * 2**23 + 127
_WIDE_ROUNDER = 1.5 * 2**52 + 1023
_LOG_SMALLEST_NORMAL = -87.33654
_ROOT_HALF_BITS = 0x3F3504F3


def polynomial(x: Vec, coefficients: Sequence[float | Vec]) -> Vec:
    result = Vec.full(coefficients[-1], x.dtype, x.lanes)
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
    result = polynomial(r, (1, 1, *_EXP)) * _power_of_two(biased)
    return where(x < _LOG_SMALLEST_NORMAL, 0, result)


def gaussian(square: Vec) -> Vec:
    gain = -0.5 / math.log(2)
    shifted = multiply_add(square, gain, _ROUNDER)
    fraction = multiply_add(square, gain, _ROUNDER - shifted)
    return polynomial(fraction, _GAINED_EXP2) * _power_of_two(shifted.bits_as(INT32))


def one_plus_exp(x: Vec) -> Vec:
    """``1 + exp(x)``. It overflows from 88.4 on, a little before it has to."""
    lowest, highest = (Vec.full(bound, FLOAT32, x.lanes) for bound in (-20, 89))
    biased, r = _reduce(minimum(highest, maximum(lowest, x)))
    return multiply_add(polynomial(r, (1, 1, *_EXP)), _power_of_two(biased), 1)


def exp(x: Vec) -> Vec:
    lowest, highest = (Vec.full(bound, FLOAT32, x.lanes) for bound in (-104, 89))
    biased, r = _reduce(minimum(highest, maximum(lowest, x)))
    # 2^n itself may be out of range when the result is not, so it is applied in two halves.
    n = biased - Vec.full(_ROUNDER, FLOAT32, 1).bits_as(INT32)
    first = n >> 1
    scaled = polynomial(r, (1, 1, *_EXPM1)) * _power_of_two(first + 127)
    return scaled * _power_of_two(n - first + 127)


def expm1_nonpositive(x: Vec) -> Vec:
    biased, r = _reduce(maximum(Vec.full(-20, FLOAT32, x.lanes), x))
    power = _power_of_two(biased)
    return multiply_add(multiply_add(polynomial(r, _EXPM1) * r, r, r), power, power - 1)


def expm1(x: Vec) -> Vec:
    lowest, highest = (Vec.full(bound, FLOAT32, x.lanes) for bound in (-20, 89))
    biased, r = _reduce(minimum(highest, maximum(lowest, x)))
    # 2^n itself may be out of range when the result is not.
    half = _power_of_two(biased - 1)
    result = multiply_add(multiply_add(polynomial(r, _EXPM1) * r, r, r), half, half - 0.5) * 2
    return where(abs(x) < 2.0**-25, x, result)


def within(x: Vec, bound: float) -> Vec:
    return minimum(Vec.full(bound, x.dtype, 1), maximum(Vec.full(-bound, x.dtype, 1), x))


def tanh(x: Vec) -> Vec:
    # The last floats at which the rounded quotient is exactly 1, and has not yet been above it.
    x = within(x, 8.160599 if current_target().has_fma else 8.151091)
    # Scaling is exact, and gives a leading 1, which saves a multiplication.
    above, below = ([c / _TANH_ABOVE[-1] for c in fit] for fit in (_TANH_ABOVE, _TANH_BELOW))
    return x * polynomial(x * x, above) / polynomial(x * x, below)


def log1p_unit(x: Vec) -> Vec:
    """``log(1 + x)`` for ``x`` from 0 to 1."""
    s = x / (x + 2)
    return s * polynomial(s * s, (2, *_ATANH))


def _exponent_and_mantissa(x: Vec) -> tuple[Vec, Vec]:
    """Splits a positive finite ``x``, with the mantissa between sqrt(1/2) and sqrt(2)."""
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**23, x).bits_as(INT32) - _ROOT_HALF_BITS
    exponent = (bits >> 23) - where(is_subnormal, Vec.full(23, INT32, 1), 0)
    return exponent, ((bits & 0x7FFFFF) + _ROOT_HALF_BITS).bits_as(FLOAT32)


def _log_of_finite(x: Vec) -> Vec:
    exponent, mantissa = _exponent_and_mantissa(x)
    f = mantissa - 1
    rest = multiply_add(polynomial(f, _LOG) * f, f, f)
    return multiply_add(exponent.to(FLOAT32), math.log(2), rest)


def _with_special_logs(x: Vec, ordinary: Vec) -> Vec:
    special = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), ordinary, special)


def log(x: Vec) -> Vec:
    return _with_special_logs(x, _log_of_finite(x))


def log1p(x: Vec) -> Vec:
    total = x + 1
    lost = x - (total - 1)
    return where(total.eq(1), x, _with_special_logs(total, _log_of_finite(total) + lost / total))


def _power_of_size(size: Vec, y: Vec) -> Vec:
    """``size ** y``, in float64 since ``y`` magnifies the logarithm's error."""
    exponent, mantissa = (part.to(FLOAT64) for part in _exponent_and_mantissa(size))
    s = (mantissa - 1) / (mantissa + 1)
    log2 = multiply_add(polynomial(s * s, _LOG2_SERIES), s, exponent)
    t = within(_with_special_logs(size.to(FLOAT64), log2) * y.to(FLOAT64), 200)
    shifted = t + _WIDE_ROUNDER
    whole = (shifted.bits_as(INT64) << 52).bits_as(FLOAT64)
    return (polynomial(t - (shifted - _WIDE_ROUNDER), _EXP2_SERIES) * whole).to(FLOAT32)


def _any_power(x: Vec, y: Vec) -> Vec:
    size = abs(x)
    result = where(y.eq(0) | size.eq(1) & (x.eq(1) | y.eq(y)), 1, _power_of_size(size, y))
    is_whole, is_even = (z.intrinsic("floor").eq(z) for z in (y, y * 0.5))
    result = where(is_whole & ~is_even, result.intrinsic("copysign", x), result)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


def power(x: Vec, y: Vec) -> Vec:
    """C's ``powf``."""
    if y.lanes > 1:
        return _any_power(*unify(x, y))
    # Models often write a square as a power.
    result = Var(x * x)
    with when(y.ne(2)):
        result.value = _any_power(*unify(x, y))
    return result.value


def integer_power(x: Vec, y: Vec) -> Vec:
    """``x ** y`` by repeated squaring, which wraps on overflow. ``y`` is not negative."""
    x, y = unify(x, y)
    result, square, bits = Var(Vec.full(1, x.dtype, x.lanes)), Var(x), Var(y)
    with loop_while(lambda: bits.value.any()):
        result.value *= where((bits.value & 1).eq(0), 1, square.value)
        square.value *= square.value
        bits.value >>= 1
    return result.value


def strict_maximum(a: Vec, b: Vec) -> Vec:
    """The larger one, and NaN if either is."""
    if a.is_float and not current_target().is_x86:
        return a.intrinsic("maximum", b)
    return _nan_where(a, maximum(a, b))


def strict_minimum(a: Vec, b: Vec) -> Vec:
    if a.is_float and not current_target().is_x86:
        return a.intrinsic("minimum", b)
    return _nan_where(a, minimum(a, b))


def _all_ones() -> Vec:
    """A NaN. Without mask registers, choosing it is a bitwise or, not a slower blend."""
    return Vec.full(-1, INT32, 1).bits_as(FLOAT32)


def _nan_where(source: Vec, result: Vec) -> Vec:
    if not source.is_float:
        return result
    return where(source.eq(source), result, source if current_target().has_masks else _all_ones())
