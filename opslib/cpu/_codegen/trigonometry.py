"""Sines and cosines of float32 vectors, as accurate for huge angles as for small ones."""

import math

from opslib._core.tensor_info import FLOAT32, FLOAT64, INT32
from .control import Var, when
from .elementary import polynomial, within
from .session import current_target
from .values import Vec, multiply_add, where

# (sin(r) / r - 1) / r^2, in r^2, for r <= 1.58: 8e-8. It errs upward, so that crests reach 1.
_SIN = (-0.1666666, 0.008333056, -0.00019808847, 2.6052e-06)
# pi as a sum of float32 values.
_PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
# The first 196 bits of 1 / (2 pi), as a sum of 28-bit digits.
_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107
_TURNS_A_RADIAN = tuple((_BITS >> 196 - end) % 2**28 / 2**end for end in range(28, 197, 28))
# Adding this leaves a rounded integer in a float's low bits.
_ROUNDER = 1.5 * 2**23


def _near_half_turns(x: Vec, phase: float) -> tuple[Vec, Vec]:
    """Splits ``x + phase pi`` into ``n pi + r``. Gives bits that end as ``n`` does, and ``r``."""
    shifted = (multiply_add(x, 1 / math.pi, phase) if phase else x * (1 / math.pi)) + _ROUNDER
    # The products must not be rounded.
    exact = FLOAT32 if current_target().has_fma else FLOAT64
    n, r = (shifted - _ROUNDER - phase).to(exact), x.to(exact)
    for part in _PI_PARTS:
        r = multiply_add(n, -part, r)
    return shifted.bits_as(INT32), r.to(FLOAT32)


def _far_half_turns(x: Vec, phase: float) -> tuple[Vec, Vec]:
    """As `_near_half_turns`, for any ``x``. Each digit's product is exact, so turns drop out."""
    wide = x.to(FLOAT64)
    turns, count = (Vec.full(start, FLOAT64, x.lanes) for start in (phase / 2, 0))
    for digit in _TURNS_A_RADIAN:
        product = wide * digit
        turns += product - product.intrinsic("roundeven")
        # Keeping the sum small keeps its last bits.
        half_turns = (turns * 2).intrinsic("roundeven")
        turns -= half_turns * 0.5
        count += half_turns
    return (count.to(FLOAT32) + _ROUNDER).bits_as(INT32), (turns * math.tau).to(FLOAT32)


def _wave(size: Vec, phase: float) -> Vec:
    """``sin(size + phase pi)``."""
    n, r = map(Var, _near_half_turns(size, phase))
    is_far = size > 2.0**15
    with when(is_far.any(), rarely=True):
        for variable, far in zip((n, r), _far_half_turns(size, phase), strict=True):
            variable.value = where(is_far, far, variable.value)
    angle = _flipped(r.value, n.value << 31)
    square = angle * angle
    return within(multiply_add(polynomial(square, _SIN) * square, angle, angle), 1)


def _flipped(x: Vec, sign_bit: Vec) -> Vec:
    return (x.bits_as(INT32) ^ sign_bit).bits_as(FLOAT32)


def sin(x: Vec) -> Vec:
    return _flipped(_wave(abs(x), 0), x.bits_as(INT32) & -(2**31))


def cos(x: Vec) -> Vec:
    return _wave(abs(x), 0.5)
