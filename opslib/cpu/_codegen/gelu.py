"""GELU from tables in registers, which needs no division.

The normal distribution's tail is 2 to the power of a cubic, with one for each multiple of 1/2.
"""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from opslib._core.arrays import round_up
from opslib._core.tensor_info import FLOAT32, INT32
from . import avx512
from .elementary import polynomial
from .session import current_target
from .values import Vec, where

# Around here the tail turns subnormal, which is slow, so this last piece is zero.
_LAST_CENTRE = 13
# Adding this leaves the nearest number of halves in a float's low bits.
_ROUNDER = 1.5 * 2**22
_DEGREE = 3
# A minimax fit of 2^r, for r from 0 to 1: 9e-8 of it.
_EXP2 = (0.99999994, 0.6931531, 0.24015361, 0.055826318, 0.008989341, 0.0018775769)


def gelu_or_fit(x: Vec, fit: Vec) -> Vec:
    """LLVM drops the code of ``fit`` where it is not used."""
    if not _tables_pay():
        return fit
    return _gelu(x.resized(round_up(x.lanes, avx512.LANES))).part(0, x.lanes)


def _tables_pay() -> bool:
    """Only Intel has AMX. AMD divides so quickly that the tables are slower there."""
    target = current_target()
    return "avx512dq" in target.features and target.has_matrix_tiles


def _gelu(x: Vec) -> Vec:
    size = avx512.size_at_most(x, _LAST_CENTRE)
    piece, offset = (size + _ROUNDER).bits_as(INT32), avx512.beyond_half(size)
    cubic = [avx512.look_up(Vec.of(row, FLOAT32), piece) for row in _coefficients()]
    exponent = polynomial(offset, cubic)
    tail = avx512.scaled(polynomial(avx512.fraction(exponent), _EXP2), exponent)
    return x * where(x > 0, 1 - tail, tail)


@cache
def _coefficients() -> list[list[float]]:
    """A table for each power of the distance from a piece's centre. The tail is within 2.5e-6."""
    tables = np.zeros((_DEGREE + 1, avx512.TABLE_ENTRIES), FLOAT32)
    tables[0] = -math.inf
    for piece in range(2 * _LAST_CENTRE):
        offsets = -0.25 if piece else 0, 0.25
        fit = Chebyshev.interpolate(np.vectorize(_log2_tail), _DEGREE, offsets, (piece / 2,))
        tables[:, piece] = fit.convert(kind=Polynomial).coef
    return [row.tolist() for row in tables]


def _log2_tail(offset: float, centre: float) -> float:
    return math.log2(math.erfc((centre + offset) / math.sqrt(2)) / 2)
