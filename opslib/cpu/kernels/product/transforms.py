"""Winograd's transforms along one axis, for a filter of three taps.

Input and filter are polynomials, evaluated at 0, at some pairs of opposite points, and at infinity.
Both points of a pair share the even and the odd half of each sum.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from ...._arrays import Array
from ...codegen import Vec, multiply_add

# By the outputs of a patch. These lose less accuracy than 1 and 2, and are as exact in binary.
_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}


def _points(side: int) -> list[float]:
    return [0.0, *(sign * point for point in _PAIRS[side] for sign in (1, -1))]


def _vanishing_at_others(side: int, point: float | None) -> Array:
    return np.asarray(polyfromroots([other for other in _points(side) if other != point]))


def _combination(values: Sequence[Vec], factors: Sequence[float] | Array) -> Vec:
    pairs = [(x, float(factor)) for x, factor in zip(values, factors, strict=True) if factor]
    (total, first), *rest = sorted(pairs, key=lambda pair: pair[1] != 1)
    total = total if first == 1 else total * first
    for x, factor in rest:
        total = total + x if factor == 1 else multiply_add(x, factor, total)
    return total


def of_cells(cells: Sequence[Vec]) -> list[Vec]:
    side = len(cells) - 2
    results = [_combination(cells[:-1], _vanishing_at_others(side, 0))]
    for point in _PAIRS[side]:
        factors = _vanishing_at_others(side, point)
        even = _combination(cells[:-1:2], factors[::2])
        odd = _combination(cells[1:-1:2], factors[1::2] / point)
        results += [_combination((even, odd), (1, sign * point)) for sign in (1, -1)]
    return [*results, _combination(cells, _vanishing_at_others(side, None))]


def of_taps(taps: Sequence[Vec], side: int) -> list[Vec]:
    rows = [x ** np.arange(3) / polyval(x, _vanishing_at_others(side, x)) for x in _points(side)]
    return [*(_combination(taps, row) for row in rows), taps[2]]


def to_outputs(products: Sequence[Vec]) -> list[Vec]:
    side, pairs = len(products) - 2, list(zip(products[1:-1:2], products[2::2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combination(
            (products[0], products[-1], *halves[power % 2]),
            (power == 0, power == side - 1, *(point**power for point in _PAIRS[side])),
        )
        for power in range(side)
    ]
