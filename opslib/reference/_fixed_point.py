"""gemmlowp's 16-bit fixed-point arithmetic, on int64 arrays. Qn has n bits of fraction."""

import math
from typing import Any

import numpy as np

from opslib._core.arrays import Array


def saturated(x: Any, bits: int = 16) -> Array:
    return np.asarray(np.clip(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1), np.int64)


def divided(x: Any, power: Any) -> Array:
    """``x / 2**power``, with ties away from zero."""
    return np.asarray(np.sign(x) * ((2 * np.abs(x) + (1 << power)) >> power + 1))


def times(a: Any, b: Any) -> Array:
    return saturated((a * b + 2**14) >> 15)


def scaled(x: Any, mantissa: Any, exponent: Any) -> Array:
    high = (saturated(x << np.maximum(exponent, 0), 32) * mantissa + 2**30) >> 31
    return divided(high, np.maximum(-exponent, 0))


def rescaled(x: Any, ratio: Any) -> Array:
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carry = mantissa >> 31
    exponent = exponent.astype(np.int64) + carry
    return scaled(x, (mantissa >> carry) * (exponent >= -31), exponent.clip(-31, 30))


def _constant(value: float, bits: int = 15) -> int:
    return round(value * (1 << bits))


def _exp(a: Array, bits: int) -> Array:
    quarter = 2**bits // 4
    remainder = a % quarter - quarter
    quarters, x = (remainder - a) // quarter, remainder * 2 ** (15 - bits) + _constant(1 / 8)
    x2, c = times(x, x), _constant(math.exp(-1 / 8))
    p = divided(times(divided(times(x2, x2), 2) + times(x2, x), _constant(1 / 3)) + x2, 1)
    y = saturated(c + times(c, x + p))
    for bit in range(17 - bits):
        y = np.where(quarters >> bit & 1, times(y, _constant(math.exp(-(2**bit) / 4))), y)
    return y


def _reciprocal(y: Array) -> Array:
    """``2 / (1 + y)`` in Q13."""
    d = (y + 2**15) >> 1
    x = _constant(48 / 17, 13) + times(d, _constant(-32 / 17, 13))
    for _ in range(3):
        x = x + saturated(4 * times(x, 2**13 - times(d, x)))
    return x


def logistic(a: Array) -> Array:
    upper = saturated(2 * _reciprocal(_exp(-np.abs(a), 12)))
    return np.select([a > 0, a < 0], [upper, 2**15 - 1 - upper], 2**14)


def tanh(a: Array, bits: int) -> Array:
    return np.asarray(np.sign(a) * saturated(4 * (_reciprocal(_exp(-np.abs(a), bits - 1)) - 2**13)))
