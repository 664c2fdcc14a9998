"""Winograd's algorithm for filters of three taps: where it applies, and its matrices.

Along one axis, input and filter are polynomials. They are evaluated at 0, at some pairs of opposite
points and at infinity, multiplied there, and interpolated to a *patch* of ``side`` outputs.
"""

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from .._arrays import Array, ceil_div
from .._tensor_info import FLOATS
from ..ops._products import WINOGRAD_CHANNELS
from .tasks import Product

# By the side of a patch. These lose less accuracy than 1 and 2, and are as exact in binary.
PAIRS = {2: (1.0,), 4: (0.625, 1.5)}


def is_eligible(task: Product) -> bool:
    plain = all((x.taps, x.stride, x.dilation) == (3, 1, 1) for x in (task.rows, task.columns))
    wide = min(task.src.shape[-1], task.dst.shape[-1]) >= WINOGRAD_CHANNELS
    return plain and wide and task.groups == 1 and task.src.dtype in FLOATS


def patch_count(task: Product, side: int) -> int:
    images, height, width, _ = task.dst.shape
    return images * ceil_div(height, side) * ceil_div(width, side)


def _points(side: int) -> list[float]:
    return [0.0, *(sign * point for point in PAIRS[side] for sign in (1, -1))]


def vanishing_at_others(side: int, point: float | None) -> Array:
    return np.asarray(polyfromroots([other for other in _points(side) if other != point]))


def cells_matrix(side: int) -> Array:
    rows = [[*vanishing_at_others(side, point), 0] for point in _points(side)]
    return np.array([*rows, vanishing_at_others(side, None)])


def taps_matrix(side: int) -> Array:
    rows = [x ** np.arange(3) / polyval(x, vanishing_at_others(side, x)) for x in _points(side)]
    return np.array([*rows, (0, 0, 1)])


def outputs_matrix(side: int) -> Array:
    return np.array([[*(x**n for x in _points(side)), n == side - 1] for n in range(side)])
