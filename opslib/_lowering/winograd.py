"""Winograd's algorithm for filters of three taps: where it applies, and its matrices.

Along one axis, input and filter are polynomials. They are evaluated at 0, at some pairs of opposite
points and at infinity, multiplied there, and interpolated to a *patch* of ``side`` outputs.
"""

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from .._arrays import Array, ceil_div
from ..ops._products import WINOGRAD_CHANNELS
from .tasks import Product

Pairs = tuple[float, ...]

# By the side of a patch. These lose less accuracy than 1 and 2, and are as exact in binary.
PAIRS: dict[int, Pairs] = {2: (1.0,), 4: (0.625, 1.5)}


def is_eligible(task: Product) -> bool:
    plain = all((x.taps, x.stride, x.dilation) == (3, 1, 1) for x in (task.rows, task.columns))
    wide = min(task.src.shape[-1], task.dst.shape[-1]) >= WINOGRAD_CHANNELS
    return plain and wide and task.groups == 1


def patch_count(task: Product, side: int) -> int:
    images, height, width, _ = task.dst.shape
    return images * ceil_div(height, side) * ceil_div(width, side)


def _points(pairs: Pairs) -> list[float]:
    return [0.0, *(sign * point for point in pairs for sign in (1, -1))]


def vanishing_at_others(pairs: Pairs, point: float | None) -> Array:
    return np.asarray(polyfromroots([other for other in _points(pairs) if other != point]))


def divisors(pairs: Pairs) -> Array:
    """What interpolation divides the product at each point by."""
    return np.array([*(polyval(x, vanishing_at_others(pairs, x)) for x in _points(pairs)), 1])


def powers(pairs: Pairs, count: int) -> Array:
    """Evaluates ``count`` coefficients at each point."""
    exponents = np.arange(count)
    return np.array([*(x**exponents for x in _points(pairs)), exponents == count - 1])


def cells_matrix(side: int) -> Array:
    rows = [[*vanishing_at_others(PAIRS[side], point), 0] for point in _points(PAIRS[side])]
    return np.array([*rows, vanishing_at_others(PAIRS[side], None)])


def taps_matrix(side: int) -> Array:
    return powers(PAIRS[side], 3) / divisors(PAIRS[side])[:, None]


def outputs_matrix(side: int) -> Array:
    return powers(PAIRS[side], side).T
