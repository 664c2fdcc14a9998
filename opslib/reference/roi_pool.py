"""RoiPool, a bin at a time."""

import numpy as np

from .._arrays import Array
from .._tensor_info import FLOAT32, TensorInfo
from ..ops.roi_pool import RoiPool
from .boxes import images_of
from .values import Value, round_away, store


def _bins(ends: Array, count: int) -> list[slice]:
    """In float32, which decides on which side of a cell's border an edge falls."""
    low, high = map(int, round_away(ends))
    size = np.float32(max(high - low + 1, 1)) / np.float32(count)
    edges = np.arange(count + 1).astype(FLOAT32) * size
    pairs = zip(np.floor(edges[:-1]), np.ceil(edges[1:]), strict=True)
    return [slice(max(low + int(first), 0), max(low + int(stop), 0)) for first, stop in pairs]


def roi_pool(op: RoiPool, src: Value, rois: Value, dst: TensorInfo) -> Array:
    result = np.zeros(dst.shape)
    order = (0, 2, 3, 1) if op.layout == "nchw" else (0, 1, 2, 3)
    maps = src.real.transpose(order)
    scales = np.array(op.spatial_scale)[[1, 0, 1, 0]]
    boxes = (rois.real[:, 1:] * scales).astype(FLOAT32).astype(np.float64)
    for out, box, image in zip(
        result.transpose(order), boxes, images_of(rois, len(maps)), strict=True
    ):
        if image < 0 or not (np.abs(box) < 2**24).all():
            continue
        down, across = _bins(box[1::2], out.shape[0]), _bins(box[::2], out.shape[1])
        for y, x in np.ndindex(out.shape[:2]):
            if (cells := maps[image, down[y], across[x]]).size:
                out[y, x] = cells.max(axis=(0, 1))
    return store(result, dst)
