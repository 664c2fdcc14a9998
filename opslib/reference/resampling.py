"""Resizing and transposed convolution."""

from collections.abc import Callable

import numpy as np

from .._arrays import Array
from .._tensor_info import TensorInfo
from ..ops.conv_transpose import ConvTranspose2d
from ..ops.resize import Resize
from .products import finish_sums
from .values import Value, store
from .windows import from_nhwc, to_nhwc

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def resize(op: Resize, src: Value, dst: TensorInfo) -> Array:
    if op.mode == "nearest" and dst.quantization is None:
        return resized(op, src.info, src.stored, dst)
    return store(resized(op, src.info, src.real, dst), dst)


def resized(op: Resize, src: TensorInfo, values: Array, dst: TensorInfo) -> Array:
    """The result for ``values`` in place of the input, in their own dtype."""
    rows, columns = op._samples(src)
    x = to_nhwc(values, op.layout)
    for axis, samples in (1, rows), (2, columns):
        positions = samples.positions.astype(np.float64)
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


def conv_transpose(
    op: ConvTranspose2d, src: Value, weights: Value, dst: TensorInfo, bias: Value | None = None
) -> Array:
    rows, columns = op._axes(src.info, weights.info)
    x, w = to_nhwc(src.centered, op.layout), to_nhwc(weights.centered, op.layout)
    filters, depth = len(w), w.shape[-1]
    by_group = x.reshape(*x.shape[:3], op.groups, depth)
    # A last row and column take what falls outside.
    sums = np.zeros((len(x), rows.outputs + 1, columns.outputs + 1, filters), x.dtype)
    for taps in np.ndindex(rows.taps, columns.taps):
        matrices = w[:, taps[0], taps[1]].reshape(op.groups, filters // op.groups, depth)
        products = np.einsum("nhwgc,goc->nhwgo", by_group, matrices)
        targets = []
        for axis, tap in zip((rows, columns), taps, strict=True):
            cells = np.arange(axis.size) * axis.stride - axis.before + tap * axis.dilation
            targets.append(np.where((cells >= 0) & (cells < axis.outputs), cells, -1))
        sums[:, targets[0][:, None], targets[1]] += products.reshape(*x.shape[:3], filters)
    sums = sums[:, :-1, :-1] + (0 if bias is None else bias.centered)
    return from_nhwc(finish_sums(sums, src, weights, dst, op.activation, op.rounding), op.layout)
