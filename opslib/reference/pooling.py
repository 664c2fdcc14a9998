"""The references of pooling."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from opslib.ops._sliding import Axis
from ._values import Value, reference_for
from ._windows import from_nhwc, positions, to_nhwc
from .elementwise import store_activated


@reference_for(ops.Pool2d, ops.Pool3d)
def pool(op: ops.Pool2d | ops.Pool3d, src: Value, dst: TensorInfo) -> Array:
    axes = op._axes(src.info)
    x = to_nhwc(src.real, op.layout)

    def folded(cells: Array, fold: np.ufunc) -> Array:
        for along, axis in enumerate(axes, 1):
            cells = _fold_windows(cells, axis, along, fold)
        return cells

    def counted(axis: Axis) -> Array:
        low, high = (0, axis.size) if op.exclude_padding else (-axis.before, axis.size + axis.after)
        return np.array([len(cells) for cells in _cells_within(axis, low, high)], np.float64)

    if op.kind == "max":
        result = folded(x, np.maximum)
    else:
        power = 2 if op.kind == "l2" else 1
        total = folded(x**power, np.add)
        result = (total / reduce(np.multiply.outer, map(counted, axes))[..., None]) ** (1 / power)
    return store_activated(from_nhwc(result, op.layout), dst, op.activation)


def _cells_within(axis: Axis, low: int, high: int) -> Iterator[range]:
    """For each window, the cells that it has from ``low`` up to ``high``."""
    for start in map(int, positions(axis, 0)):
        first = max(start, low + (start - low) % axis.dilation)
        yield range(first, min(start + axis.reach, high), axis.dilation)


def _fold_windows(x: Array, axis: Axis, along: int, fold: np.ufunc) -> Array:
    windows = (np.take(x, cells, along) for cells in _cells_within(axis, 0, axis.size))
    return np.stack([fold.reduce(window, along) for window in windows], along)
