"""The references of stacks, shuffles and blocks in the batch."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo, zero_points
from opslib.ops._checks import stored_alike
from opslib.ops._sliding import pair
from ._values import Value, reference_for, store
from ._windows import from_nhwc, to_nhwc


@reference_for(ops.Stack)
def stack(op: ops.Stack, dst: TensorInfo, **sources: Value) -> Array:
    parts = [
        x.stored if stored_alike(x.info, dst) else store(x.real, dst) for x in sources.values()
    ]
    return np.stack(parts, op.axis)


@reference_for(ops.Unstack)
def unstack(op: ops.Unstack, src: Value, **outputs: TensorInfo) -> tuple[Array, ...]:
    return tuple(np.moveaxis(src.stored, op.axis, 0))


@reference_for(ops.ChannelShuffle)
def shuffle(op: ops.ChannelShuffle, src: Value, dst: TensorInfo) -> Array:
    size = dst.shape[op.axis]
    return src.stored.take(np.arange(size).reshape(op.groups, size // op.groups).T.ravel(), op.axis)


@reference_for(ops.SpaceToBatch)
def space_to_batch(op: ops.SpaceToBatch, src: Value, dst: TensorInfo) -> Array:
    (high, wide), zero = pair(op.block), zero_points(dst).astype(dst.dtype)
    x = np.pad(to_nhwc(src.stored, op.layout), [(0, 0), *op.padding, (0, 0)], constant_values=zero)
    parts = [x[:, row::high, column::wide] for row, column in np.ndindex(high, wide)]
    return from_nhwc(np.concatenate(parts), op.layout)


@reference_for(ops.BatchToSpace)
def batch_to_space(op: ops.BatchToSpace, src: Value, dst: TensorInfo) -> Array:
    (high, wide), ((top, bottom), (left, right)) = pair(op.block), op.crop
    parts = np.split(to_nhwc(src.stored, op.layout), high * wide)
    images, height, width, channels = parts[0].shape
    whole = np.empty((images, height * high, width * wide, channels), dst.dtype)
    for part, (row, column) in zip(parts, np.ndindex(high, wide), strict=True):
        whole[:, row::high, column::wide] = part
    return from_nhwc(whole[:, top : height * high - bottom, left : width * wide - right], op.layout)
