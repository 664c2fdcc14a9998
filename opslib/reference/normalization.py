"""The normalizations, and running sums."""

import numpy as np

from .._arrays import Array
from .._tensor_info import TensorInfo, scales
from ..ops.cumsum import CumSum
from ..ops.normalization import BatchNorm, GroupNorm, L2Normalize, LayerNorm, LocalResponseNorm
from .elementwise import activate
from .values import Value, store


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float, center: bool = True) -> Array:
    if x.size == 0:
        return x
    deviations = x - x.mean(axes, keepdims=True) if center else x
    return np.asarray(deviations / np.sqrt(np.mean(deviations**2, axes, keepdims=True) + epsilon))


def _weighted(x: Array, scale: Value | None = None, bias: Value | None = None) -> Array:
    return np.asarray(x * (scale.real if scale else 1) + (bias.real if bias else 0))


def _channel_axis(layout: str) -> int:
    return 1 if layout == "nchw" else -1


def layer_norm(op: LayerNorm, src: Value, dst: TensorInfo, **weights: Value) -> Array:
    axes = tuple(range(dst.ndim))[op.axis :]
    return store(_weighted(_standardized(src.real, axes, op.epsilon, op.center), **weights), dst)


def group_norm(op: GroupNorm, src: Value, dst: TensorInfo, **weights: Value) -> Array:
    x = np.moveaxis(src.real, _channel_axis(op.layout), -1)
    if x.size:
        groups = op.groups or x.shape[-1]
        grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        x = _standardized(grouped, (1, 3), op.epsilon).reshape(x.shape)
    return store(np.moveaxis(_weighted(x, **weights), -1, _channel_axis(op.layout)), dst)


def batch_norm(
    op: BatchNorm, src: Value, mean: Value, variance: Value, dst: TensorInfo, **weights: Value
) -> Array:
    x = np.moveaxis(src.real, _channel_axis(op.layout), -1)
    x = _weighted((x - mean.real) / np.sqrt(variance.real + op.epsilon), **weights)
    return store(np.moveaxis(activate(x, op.activation), -1, _channel_axis(op.layout)), dst)


def l2_normalize(op: L2Normalize, src: Value, dst: TensorInfo) -> Array:
    x = src.centered * float(scales(src.info))
    divisor = np.maximum(np.sqrt(np.sum(x**2, op.axis, keepdims=True)), op.epsilon)
    return store(x / np.where(divisor == 0, 1, divisor), dst)


def local_response_norm(op: LocalResponseNorm, src: Value, dst: TensorInfo) -> Array:
    x = np.moveaxis(src.real, _channel_axis(op.layout), 0)
    squares = np.empty_like(x)
    for channel in range(len(x)):
        first = channel - (op.size - 1) // 2
        squares[channel] = np.sum(x[max(first, 0) : first + op.size] ** 2, axis=0)
    result = x / (op.bias + op.alpha / op.size * squares) ** op.beta
    return store(np.moveaxis(result, 0, _channel_axis(op.layout)), dst)


def cumsum(op: CumSum, src: Value, dst: TensorInfo) -> Array:
    order = slice(None, None, -1 if op.reverse else 1)
    sums = np.cumsum(np.moveaxis(src.centered, op.axis, 0)[order], axis=0)
    if op.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, op.axis).astype(dst.dtype)
