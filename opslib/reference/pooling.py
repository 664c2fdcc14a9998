"""Pooling and softmax."""

from functools import reduce

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo, scales
from ..ops._sliding import Axis
from .elementwise import store_activated
from .values import Value, store
from .windows import from_nhwc, positions, taps, to_nhwc


def pool(op: ops.Pool2d, src: Value, dst: TensorInfo) -> Array:
    rows, columns = op._axes(src.info)
    x = to_nhwc(src.real, op.layout)

    def counted(axis: Axis) -> Array:
        low, high = (0, axis.size) if op.exclude_padding else (-axis.before, axis.size + axis.after)
        cells = np.array([positions(axis, tap) for tap in range(axis.taps)])
        return np.asarray(((cells >= low) & (cells < high)).sum(axis=0))

    if op.kind == "max":
        result = reduce(np.maximum, (cells for _, _, cells in taps(x, rows, columns, -np.inf)))
    else:
        power = 2 if op.kind == "l2" else 1
        total = sum(cells**power for _, _, cells in taps(x, rows, columns, 0))
        result = (total / np.outer(counted(rows), counted(columns))[:, :, None]) ** (1 / power)
    return store_activated(from_nhwc(result, op.layout), dst, op.activation)


def softmax(op: ops.Softmax, src: Value, dst: TensorInfo) -> Array:
    x = src.centered * float(scales(src.info))
    exponents = op.beta * (x - x.max(axis=op.axis, keepdims=True, initial=-np.inf))
    # The sum less the 1 of a peak, beside which even float64 would lose small terms.
    peaks = (exponents == 0).sum(axis=op.axis, keepdims=True)
    rest = np.where(exponents == 0, 0, np.exp(exponents)).sum(axis=op.axis, keepdims=True)
    rest += peaks - 1
    return store(exponents - np.log1p(rest) if op.log else np.exp(exponents) / (1 + rest), dst)
