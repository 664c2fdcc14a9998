"""Winograd's transforms along one axis. Opposite points share the even and odd half of each sum."""

from collections.abc import Sequence

from ...._arrays import Array
from ...._lowering.winograd import PAIRS, taps_matrix, vanishing_at_others
from ...codegen import Vec, multiply_add


def _combination(values: Sequence[Vec], factors: Sequence[float] | Array) -> Vec:
    pairs = [(x, float(factor)) for x, factor in zip(values, factors, strict=True) if factor]
    (total, first), *rest = sorted(pairs, key=lambda pair: pair[1] != 1)
    total = total if first == 1 else total * first
    for x, factor in rest:
        total = total + x if factor == 1 else multiply_add(x, factor, total)
    return total


def of_cells(cells: Sequence[Vec]) -> list[Vec]:
    side = len(cells) - 2
    results = [_combination(cells[:-1], vanishing_at_others(side, 0))]
    for point in PAIRS[side]:
        factors = vanishing_at_others(side, point)
        even = _combination(cells[:-1:2], factors[::2])
        odd = _combination(cells[1:-1:2], factors[1::2] / point)
        results += [_combination((even, odd), (1, sign * point)) for sign in (1, -1)]
    return [*results, _combination(cells, vanishing_at_others(side, None))]


def of_taps(taps: Sequence[Vec], side: int) -> list[Vec]:
    return [_combination(taps, row) for row in taps_matrix(side)]


def to_outputs(products: Sequence[Vec]) -> list[Vec]:
    side, pairs = len(products) - 2, list(zip(products[1:-1:2], products[2::2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combination(
            (products[0], products[-1], *halves[power % 2]),
            (power == 0, power == side - 1, *(point**power for point in PAIRS[side])),
        )
        for power in range(side)
    ]
