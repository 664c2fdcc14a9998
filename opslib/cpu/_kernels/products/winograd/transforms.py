"""Winograd's transforms along one axis. Opposite points share the even and odd half of each sum.

For floats, the divisions are folded into the weights. Bytes are transformed as int16, which cannot
be divided, so their outputs come out up to 576 times too large. A modular inverse removes the 9 of
that, even if sums wrapped on the way, but the 64 costs six bits of int32.
"""

from collections.abc import Sequence

import numpy as np

from opslib._core.arrays import Array
from opslib._lowering.rules.products.winograd import (
    PAIRS,
    divisors,
    outputs_matrix,
    powers,
    taps_matrix,
    vanishing_at_others,
)
from opslib.cpu._codegen import Vec, multiply_add

# The points for integers. Nine-bit cells grow at most 100 times and taps 49, so both fit int16.
_WHOLE_PAIRS = {2: (1.0,), 4: (1.0, 2.0)}
# By patch side, the least common multiple of the divisors that those points need.
_DENOMINATORS = {2: 2, 4: 24}


def _combination(values: Sequence[Vec], factors: Sequence[float] | Array) -> Vec:
    pairs = [(x, float(factor)) for x, factor in zip(values, factors, strict=True) if factor]
    (total, first), *rest = sorted(pairs, key=lambda pair: pair[1] != 1)
    total = total if first == 1 else total * first
    for x, factor in rest:
        total = total + x if factor == 1 else multiply_add(x, factor, total)
    return total


def of_cells(cells: Sequence[Vec]) -> list[Vec]:
    pairs = (PAIRS if cells[0].is_float else _WHOLE_PAIRS)[len(cells) - 2]
    results = [_combination(cells[:-1], vanishing_at_others(pairs, 0))]
    for point in pairs:
        factors = vanishing_at_others(pairs, point)
        even = _combination(cells[:-1:2], factors[::2])
        odd = _combination(cells[1:-1:2], factors[1::2] / point)
        results += [_combination((even, odd), (1, sign * point)) for sign in (1, -1)]
    return [*results, _combination(cells, vanishing_at_others(pairs, None))]


def of_taps(taps: Sequence[Vec], side: int) -> list[Vec]:
    matrix = taps_matrix(side) if taps[0].is_float else powers(_WHOLE_PAIRS[side], 3)
    return [_combination(taps, row) for row in matrix]


def to_outputs(products: Sequence[Vec]) -> list[Vec]:
    side, pairs = len(products) - 2, list(zip(products[1:-1:2], products[2::2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    matrix = outputs_matrix(side)
    if not products[0].is_float:
        points = _WHOLE_PAIRS[side]
        matrix = powers(points, side).T * (_DENOMINATORS[side] / divisors(points))
    return [
        _combination((products[0], products[-1], *halves[power % 2]), (*row[[0, -1]], *row[1:-1:2]))
        for power, row in enumerate(matrix)
    ]


def _twos(side: int) -> int:
    """The power of two in the denominators of both axes. Only that part of them costs range."""
    return (_DENOMINATORS[side] & -_DENOMINATORS[side]) ** 2


def largest_exact_sum(side: int) -> int:
    return np.iinfo(np.int32).max // _twos(side)


def finished(output: Vec, side: int) -> Vec:
    """Divides out the denominators that `to_outputs` left in an integer, on both axes."""
    if output.is_float:
        return output
    inverse = pow(_DENOMINATORS[side] ** 2 // _twos(side), -1, 2**32)
    return (output * inverse) >> (_twos(side).bit_length() - 1)
