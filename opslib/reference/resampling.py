"""The references of resizing."""

from collections.abc import Callable

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from ._values import Value, reference_for, store
from ._windows import to_nhwc

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


@reference_for(ops.Resize)
def resize(op: ops.Resize, src: Value, dst: TensorInfo) -> Array:
    if op.mode == "nearest" and dst.quantization is None:
        return resized(op, src.info, src.stored, dst)
    return store(resized(op, src.info, src.real, dst), dst)


def resized(op: ops.Resize, src: TensorInfo, values: Array, dst: TensorInfo) -> Array:
    """Resizes ``values``, which have the shape of ``src``, without converting their dtype."""
    rows, columns = op._samples(src)
    x = to_nhwc(values, op.layout)
    for axis, samples in (1, rows), (2, columns):
        positions = samples.positions.astype(np.float64)
        if op._is_filtered and positions.size:
            cells, weights = op._filter(axis - 1, x.shape[axis], samples)
            weights = weights.reshape(*weights.shape, *[1] * (3 - axis))
            x = np.where(weights == 0, 0, x.take(cells, axis) * weights).sum(axis)
            continue
        if op.mode == "nearest":
            x = x.take(_ROUNDINGS[op.nearest](positions).astype(int), axis)
            continue
        below, above = (x.take(side(positions).astype(int), axis) for side in (np.floor, np.ceil))
        share = (positions % 1).reshape(-1, *[1] * (3 - axis))
        x = np.where(share == 0, below, below * (1 - share) + above * share)
    result = np.full(dst.shape, op.fill if op.region else 0, values.dtype)
    down, across = (slice(axis.outputs.start, axis.outputs.stop) for axis in (rows, columns))
    to_nhwc(result, op.layout)[:, down, across] = x
    return result
