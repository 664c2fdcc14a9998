"""The references of softmax and the normalizations."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo, scales
from opslib.ops._checks import channel_axis_of
from ._values import Value, reference_for, store
from .elementwise import activate


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float, center: bool = True) -> Array:
    if x.size == 0:
        return x
    deviations = x - x.mean(axes, keepdims=True) if center else x
    return np.asarray(deviations / np.sqrt(np.mean(deviations**2, axes, keepdims=True) + epsilon))


def _weighted(x: Array, scale: Value | None = None, bias: Value | None = None) -> Array:
    return np.asarray(x * (scale.real if scale else 1) + (bias.real if bias else 0))


@reference_for(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, src: Value, dst: TensorInfo, **weights: Value) -> Array:
    axes = tuple(range(dst.ndim))[op.axis :]
    return store(_weighted(_standardized(src.real, axes, op.epsilon, op.center), **weights), dst)


@reference_for(ops.GroupNorm)
def group_norm(op: ops.GroupNorm, src: Value, dst: TensorInfo, **weights: Value) -> Array:
    x = np.moveaxis(src.real, channel_axis_of(op.layout), -1)
    if x.size:
        groups = op.groups or x.shape[-1]
        grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        x = _standardized(grouped, (1, 3), op.epsilon).reshape(x.shape)
    return store(np.moveaxis(_weighted(x, **weights), -1, channel_axis_of(op.layout)), dst)


@reference_for(ops.BatchNorm)
def batch_norm(
    op: ops.BatchNorm, src: Value, mean: Value, variance: Value, dst: TensorInfo, **weights: Value
) -> Array:
    x = np.moveaxis(src.real, channel_axis_of(op.layout), -1)
    x = _weighted((x - mean.real) / np.sqrt(variance.real + op.epsilon), **weights)
    return store(np.moveaxis(activate(x, op.activation), -1, channel_axis_of(op.layout)), dst)


@reference_for(ops.L2Normalize)
def l2_normalize(op: ops.L2Normalize, src: Value, dst: TensorInfo) -> Array:
    x = src.centered * float(scales(src.info))
    divisor = np.maximum(np.sqrt(np.sum(x**2, op.axis, keepdims=True)), op.epsilon)
    return store(x / np.where(divisor == 0, 1, divisor), dst)


@reference_for(ops.LocalResponseNorm)
def local_response_norm(op: ops.LocalResponseNorm, src: Value, dst: TensorInfo) -> Array:
    x = np.moveaxis(src.real, channel_axis_of(op.layout), 0)
    squares = np.empty_like(x)
    for channel in range(len(x)):
        first = channel - (op.size - 1) // 2
        squares[channel] = np.sum(x[max(first, 0) : first + op.size] ** 2, axis=0)
    result = x / (op.bias + op.alpha / op.size * squares) ** op.beta
    return store(np.moveaxis(result, 0, channel_axis_of(op.layout)), dst)


@reference_for(ops.Softmax)
def softmax(op: ops.Softmax, src: Value, dst: TensorInfo) -> Array:
    x = src.centered * float(scales(src.info))
    exponents = op.beta * (x - x.max(axis=op.axis, keepdims=True, initial=-np.inf))
    # One peak's term of 1 is left out of the sum, or even float64 would round small terms away.
    peaks = (exponents == 0).sum(axis=op.axis, keepdims=True)
    rest = np.where(exponents == 0, 0, np.exp(exponents)).sum(axis=op.axis, keepdims=True)
    rest += peaks - 1
    return store(exponents - np.log1p(rest) if op.log else np.exp(exponents) / (1 + rest), dst)
