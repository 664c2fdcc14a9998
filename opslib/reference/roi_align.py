"""RoiAlign, as one matrix of interpolation weights for each axis."""

import math

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo
from .boxes import images_of
from .values import Value, store


def sample_positions(op: ops.RoiAlign, box: Array, axis: int) -> Array:
    """(bins, samples) positions on the feature map, down (axis 0) or across (axis 1)."""
    bins, scale, ratio = (
        np.array(pair)[axis].item() for pair in (op.size, op.spatial_scale, op.sampling_ratio)
    )
    low, high = box[1 - axis :: 2] * scale
    if not (abs(low) < 2**24 and abs(high) < 2**24):
        return np.zeros((bins, 0))
    size = (high - low if op.aligned else max(high - low, 1)) / bins
    samples = ratio or max(math.ceil(np.float32(size)), 0)
    offsets = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples
    return np.asarray(low - 0.5 * op.aligned + offsets * size)


def _weights(positions: Array, extent: int) -> Array:
    weights = np.zeros((len(positions), extent))
    for row, samples in zip(weights, positions, strict=True):
        inside = np.clip(samples[(samples >= -1) & (samples <= extent)], 0, extent - 1)
        row += np.maximum(1 - np.abs(inside[:, None] - np.arange(extent)), 0).sum(axis=0)
    return np.asarray(weights / max(positions.shape[1], 1))


def roi_align(op: ops.RoiAlign, src: Value, rois: Value, dst: TensorInfo) -> Array:
    result = np.zeros(dst.shape)
    order = (0, 2, 3, 1) if op.layout == "nchw" else (0, 1, 2, 3)
    maps, boxes = src.real.transpose(order), rois.real[:, 1:]
    for out, box, image in zip(
        result.transpose(order), boxes, images_of(rois, len(maps)), strict=True
    ):
        if image < 0:
            continue
        down, across = (_weights(sample_positions(op, box, n), maps.shape[1 + n]) for n in (0, 1))
        for y, x in np.ndindex(out.shape[:2]):
            # Cells without weight are left out, since they may hold NaN.
            rows, columns = np.flatnonzero(down[y]), np.flatnonzero(across[x])
            cells = maps[image][np.ix_(rows, columns)]
            out[y, x] = np.einsum("i,j,ijc->c", down[y, rows], across[x, columns], cells)
    return store(result, dst)
