"""Pooling and softmax."""

from collections.abc import Iterator

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo, scales
from ..ops._sliding import Axis
from .elementwise import store_activated
from .values import Value, store
from .windows import from_nhwc, positions, to_nhwc


def pool(op: ops.Pool2d, src: Value, dst: TensorInfo) -> Array:
    rows, columns = op._axes(src.info)
    x = to_nhwc(src.real, op.layout)

    def folded(cells: Array, fold: np.ufunc) -> Array:
        return _fold_windows(_fold_windows(cells, rows, 1, fold), columns, 2, fold)

    def counted(axis: Axis) -> Array:
        low, high = (0, axis.size) if op.exclude_padding else (-axis.before, axis.size + axis.after)
        return np.array([len(cells) for cells in _cells_within(axis, low, high)], np.float64)

    if op.kind == "max":
        result = folded(x, np.maximum)
    else:
        power = 2 if op.kind == "l2" else 1
        total = folded(x**power, np.add)
        result = (total / np.outer(counted(rows), counted(columns))[:, :, None]) ** (1 / power)
    return store_activated(from_nhwc(result, op.layout), dst, op.activation)


def _cells_within(axis: Axis, low: int, high: int) -> Iterator[range]:
    """For each window, the cells that it has from ``low`` up to ``high``."""
    for start in map(int, positions(axis, 0)):
        first = max(start, low + (start - low) % axis.dilation)
        yield range(first, min(start + axis.reach, high), axis.dilation)


def _fold_windows(x: Array, axis: Axis, along: int, fold: np.ufunc) -> Array:
    windows = (np.take(x, cells, along) for cells in _cells_within(axis, 0, axis.size))
    return np.stack([fold.reduce(window, along) for window in windows], along)


def softmax(op: ops.Softmax, src: Value, dst: TensorInfo) -> Array:
    x = src.centered * float(scales(src.info))
    exponents = op.beta * (x - x.max(axis=op.axis, keepdims=True, initial=-np.inf))
    # The sum less the 1 of a peak, beside which even float64 would lose small terms.
    peaks = (exponents == 0).sum(axis=op.axis, keepdims=True)
    rest = np.where(exponents == 0, 0, np.exp(exponents)).sum(axis=op.axis, keepdims=True)
    rest += peaks - 1
    return store(exponents - np.log1p(rest) if op.log else np.exp(exponents) / (1 + rest), dst)
