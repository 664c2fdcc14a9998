"""The references of reductions and running sums."""

import math
from collections.abc import Callable

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import INT32, INT64, TensorInfo, scales, zero_points
from opslib.ops._checks import stored_alike
from ._values import Value, reference_for, saturate, store

_OF_ROWS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda rows: rows.sum(axis=1),
    "mean": lambda rows: rows.sum(axis=1) / np.float64(rows.shape[1]),
    "prod": lambda rows: rows.prod(axis=1),
    "sum_squares": lambda rows: np.square(rows).sum(axis=1),
}


@reference_for(ops.Reduce)
def reduce(op: ops.Reduce, src: Value, dst: TensorInfo) -> Array:
    folded = sorted(op._folded_axes(src.info))
    order = [axis for axis in range(src.info.ndim) if axis not in folded] + folded
    terms = math.prod(src.info.shape[axis] for axis in folded)
    rows = Value(src.stored.transpose(order).reshape(dst.size, terms), src.info)

    if op.kind not in _OF_ROWS:
        picked = Value(getattr(rows.stored, op.kind)(axis=1).reshape(dst.shape), src.info)
        as_stored = dst.quantization is None or stored_alike(src.info, dst)
        return picked.stored.astype(dst.dtype) if as_stored else store(picked.real, dst)

    if dst.dtype == INT64:
        return _OF_ROWS[op.kind](rows.stored).reshape(dst.shape)

    exact = rows.real if op.kind == "prod" else rows.centered * float(scales(src.info))
    result = _OF_ROWS[op.kind](exact).reshape(dst.shape)
    if dst.quantization is None and dst.dtype != INT32:
        return result.astype(dst.dtype)
    steps = np.rint(np.nan_to_num(result / float(scales(dst))))
    return saturate(steps + zero_points(dst), dst.dtype)


@reference_for(ops.CumSum)
def cumsum(op: ops.CumSum, src: Value, dst: TensorInfo) -> Array:
    order = slice(None, None, -1 if op.reverse else 1)
    sums = np.cumsum(np.moveaxis(src.centered, op.axis, 0)[order], axis=0)
    if op.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, op.axis).astype(dst.dtype)
