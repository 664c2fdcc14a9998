"""Winograd's algorithm for filters of three taps: where it applies, and its matrices.

Along one axis, input and filter are polynomials. They are evaluated at 0, at some pairs of opposite
points and at infinity, multiplied there, and interpolated to a *patch* of ``side`` outputs.

Float patches need a *guard*, and one that fails it is computed by plain convolution instead. In a
4x4 patch, every output gets a share of the rounding error of the largest cell, even if its window
does not hold that cell. So the guard compares the patch's *peak*, its largest element, with each
window's *level*: the mean element of its heaviest cell. In a 2x2 patch an output sees only its own
window, and the guard merely keeps infinities and overflows out of the transforms.

Elements count by their magnitude times the *gain* of their channel, since a channel with small
weights adds little to a sum or to its error.
"""

from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import FLOAT32, INT32, TensorInfo
from opslib._lowering.ir.formulas.folds import Fold
from opslib._lowering.ir.formulas.tracing import Expr, at_least, setting, trace, where
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._product_types import WINOGRAD_CHANNELS

Pairs = tuple[float, ...]

# The points, by patch side. 0.625 and 1.5 are exact in binary, and more accurate than 1 and 2.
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
    """The matrix that evaluates a polynomial of ``count`` coefficients at each point."""
    exponents = np.arange(count)
    return np.array([*(x**exponents for x in _points(pairs)), exponents == count - 1])


def cells_matrix(side: int) -> Array:
    """The input transform, usually written B^T."""
    rows = [[*vanishing_at_others(PAIRS[side], point), 0] for point in _points(PAIRS[side])]
    return np.array([*rows, vanishing_at_others(PAIRS[side], None)])


def taps_matrix(side: int) -> Array:
    """The filter transform, usually written G."""
    return powers(PAIRS[side], 3) / divisors(PAIRS[side])[:, None]


def outputs_matrix(side: int) -> Array:
    """The output transform, usually written A^T."""
    return powers(PAIRS[side], side).T


# With no larger a peak and no smaller a gain, nothing overflows inside the transforms.
MAX_PEAK, _MIN_GAIN = 2.0**96, 2.0**-20
# A filter of a single weight is the most sensitive: a peak of 56 levels moves its outputs by up to
# 7e-5 of their windows' summed magnitudes. Filters of n equal weights bear sqrt(n) times as much.
_LEAST_ALLOWANCE, _MOST_ALLOWANCE = 56.0, 256.0


def plan_guard(plan: Plan[Any], task: Product, side: int) -> tuple[Tensor, Tensor | None]:
    """Plans each channel's gain and, for 4x4 patches, the limit on the ratio of peak to level."""

    def reduced(src: Tensor, axis: int, fold: Fold, least: float = 0) -> Tensor:
        dst = temporary(TensorInfo((src.shape[1 - axis],), FLOAT32))
        load = trace(lambda x, position: abs(x.to(FLOAT32)), src.dtype, INT32)
        finish = trace(lambda x: at_least(x, setting(least, FLOAT32)), FLOAT32)
        plan.add(Reduction(src, dst, frozenset({axis}), fold, load, finish))
        return dst

    def allowance(total: Expr, largest: Expr) -> Expr:
        bearable = (total / largest).apply("sqrt") * _LEAST_ALLOWANCE
        return where(bearable < _MOST_ALLOWANCE, bearable, _MOST_ALLOWANCE)

    filters, channels = task.dst.shape[-1], task.src.shape[-1]
    gains = reduced(task.weights.viewed((9 * filters, channels)), 0, "max", _MIN_GAIN)
    if side == 2:
        return gains, None
    by_filter = task.weights.viewed((filters, 9 * channels))
    norms = reduced(by_filter, 1, "sum"), reduced(by_filter, 1, "max")
    each = temporary(norms[0].info)
    plan.add(Map(trace(allowance, FLOAT32, FLOAT32), norms, each))
    return gains, reduced(each.viewed((1, filters)), 1, "min")
