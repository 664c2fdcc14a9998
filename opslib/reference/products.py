"""Convolution, fully connected and matrix products, and the rounding of their integer sums."""

import math

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import INT32, TensorInfo, scales, zero_points
from opslib.ops.elementwise import Fused, clamp_range
from opslib.ops.products import REDUCED_RANGE
from ._values import Value, reference_for, saturate
from ._windows import from_nhwc, taps, to_nhwc
from .elementwise import narrow, store_activated


@reference_for(ops.Conv2d, ops.Conv3d)
def conv(
    op: ops.Conv2d | ops.Conv3d,
    src: Value,
    weights: Value,
    dst: TensorInfo,
    bias: Value | None = None,
) -> Array:
    axes = op._axes(src.info, weights.info)
    x, w = to_nhwc(src.centered, op.layout), to_nhwc(weights.centered, op.layout)
    shape = len(x), *(axis.outputs for axis in axes), len(w)
    pixels, filters, depth = math.prod(shape[:-1]), len(w) // op.groups, w.shape[-1]
    sums = np.zeros((op.groups, pixels, filters), x.dtype)
    for tap, cells in taps(x, *axes):
        by_group = cells.reshape(pixels, op.groups, depth).transpose(1, 0, 2)
        matrices = np.moveaxis(w, 0, -2)[tap].reshape(op.groups, filters, depth)
        sums += by_group @ matrices.transpose(0, 2, 1)
    sums = sums.transpose(1, 0, 2).reshape(shape) + (0 if bias is None else bias.centered)
    return from_nhwc(finish_sums(sums, src, weights, dst, op.activation, op.rounding), op.layout)


@reference_for(ops.ConvTranspose2d)
def conv_transpose(
    op: ops.ConvTranspose2d, src: Value, weights: Value, dst: TensorInfo, bias: Value | None = None
) -> Array:
    rows, columns = op._axes(src.info, weights.info)
    x, w = to_nhwc(src.centered, op.layout), to_nhwc(weights.centered, op.layout)
    filters, depth = len(w), w.shape[-1]
    by_group = x.reshape(*x.shape[:3], op.groups, depth)
    # An extra row and column collect the products that fall outside the output.
    sums = np.zeros((len(x), rows.outputs + 1, columns.outputs + 1, filters), x.dtype)
    for corner in np.ndindex(rows.taps, columns.taps):
        matrices = w[:, corner[0], corner[1]].reshape(op.groups, filters // op.groups, depth)
        products = np.einsum("nhwgc,goc->nhwgo", by_group, matrices)
        targets = []
        for axis, tap in zip((rows, columns), corner, strict=True):
            cells = np.arange(axis.size) * axis.stride - axis.before + tap * axis.dilation
            targets.append(np.where((cells >= 0) & (cells < axis.outputs), cells, -1))
        sums[:, targets[0][:, None], targets[1]] += products.reshape(*x.shape[:3], filters)
    sums = sums[:, :-1, :-1] + (0 if bias is None else bias.centered)
    return from_nhwc(finish_sums(sums, src, weights, dst, op.activation, op.rounding), op.layout)


@reference_for(ops.FullyConnected)
def fully_connected(
    op: ops.FullyConnected, src: Value, weights: Value, dst: TensorInfo, bias: Value | None = None
) -> Array:
    x = src.centered.reshape(src.info.shape[0], weights.info.shape[1])
    sums = x @ weights.centered.T + (0 if bias is None else bias.centered)
    return finish_sums(sums, src, weights, dst, op.activation, op.rounding)


@reference_for(ops.DynamicFullyConnected)
def dynamic_fully_connected(
    op: ops.DynamicFullyConnected,
    src: Value,
    weights: Value,
    dst: TensorInfo,
    bias: Value | None = None,
) -> Array:
    sums = dynamic_sums(op, src, weights) + (0 if bias is None else bias.real)
    return store_activated(sums, dst, op.activation)


def dynamic_sums(op: ops.DynamicFullyConnected, src: Value, weights: Value) -> Array:
    """Quantizing is defined in float32."""
    x, axis = src.real.astype(np.float32), -1 if op.per == "row" else None
    low, high = (fold(x, axis, keepdims=True, initial=0) for fold in (np.min, np.max))
    scale = np.maximum(high, -low) / 127 if op.symmetric else (high - low) / 255
    scale = np.where(scale == 0, 1, scale)
    zero = 128 if op.symmetric else np.rint(np.nan_to_num(-low / scale).clip(0, 255))
    codes = (np.rint(np.nan_to_num(x / scale)) + zero).clip(0, 255).astype(np.float64) - zero
    steps = scale.astype(np.float64) * scales(weights.info).ravel()
    if op.reduce_range:
        weights = Value(weights.stored.clip(-REDUCED_RANGE, REDUCED_RANGE), weights.info)
    return np.asarray(codes @ weights.centered.T * steps)


@reference_for(ops.MatMul)
def matmul(op: ops.MatMul, lhs: Value, rhs: Value, dst: TensorInfo) -> Array:
    def oriented(x: Array, transposed: bool) -> Array:
        return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x

    sums = oriented(lhs.centered, op.transpose_lhs) @ oriented(rhs.centered, op.transpose_rhs)
    return finish_sums(np.asarray(sums), lhs, rhs, dst, None, op.rounding)


def finish_sums(
    sums: Array, src: Value, weights: Value, dst: TensorInfo, fused: Fused, rounding: str
) -> Array:
    """From sums with their channels last to stored results."""
    if dst.dtype == INT32:
        # Products of int32 wrap, as other arithmetic on plain integers does.
        return sums.astype(INT32) if src.info.dtype == INT32 else saturate(sums, INT32)
    sum_scale = np.squeeze(scales(weights.info)).astype(np.float64) * float(scales(src.info))
    if dst.quantization is None or clamp_range(fused) is None:
        return store_activated(sums * sum_scale, dst, fused)
    multiplier = sum_scale / float(scales(dst))
    if rounding == "float":
        steps = np.nan_to_num(np.rint(sums.astype(np.float32) * multiplier.astype(np.float32)))
    else:
        steps = np.vectorize(_rescale, otypes=[np.float64])(sums, multiplier, rounding)
    return narrow(saturate(steps + zero_points(dst), dst.dtype), dst, fused)


def _rescale(total: int, multiplier: float, rounding: str) -> int:
    """Fixed-point rescaling in Python's unbounded integers."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = int(fraction * 2**31 + 0.5)
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1
    if exponent < -31:
        return 0
    product = (int(total) << max(exponent, 0)) * mantissa
    shift = max(-exponent, 0)
    if rounding == "single":
        return (product + (1 << 30 + shift)) >> 31 + shift
    high = (product + (1 << 30)) >> 31
    magnitude = (2 * abs(high) + (1 << shift)) >> shift + 1
    return magnitude if high >= 0 else -magnitude
