"""The references of sampling. Positions are defined in float32."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from opslib.ops.resampling import cubic_weights, size_pair
from opslib.ops.sampling import CUBIC_COEFFICIENT
from ._values import Value, reference_for, store
from ._windows import from_nhwc, to_nhwc


def _sampled(
    x: Array,
    images: Array,
    positions: Sequence[Array],
    mode: str,
    inside: Callable[[Array, int], Array],
) -> Array:
    """A cell that ``inside`` leaves outside the image counts as zero."""
    total = np.zeros((*np.broadcast_shapes(*(at.shape for at in positions)), x.shape[-1]))
    for taps in product(range(-1, 3), repeat=len(positions)):
        weight, cells = np.ones(total.shape[:-1]), []
        for at, tap, size in zip(positions, taps, x.shape[1:], strict=False):
            distance = np.abs(at - np.floor(at) - np.float32(tap)).astype(np.float64)
            share = (
                cubic_weights(distance, CUBIC_COEFFICIENT)
                if mode == "cubic"
                else np.maximum(1 - distance, 0)
            )
            cell = inside(np.floor(at) + np.float32(tap), size).astype(int)
            weight = weight * share * ((cell >= 0) & (cell < size))
            cells.append(cell.clip(0, size - 1))
        total += np.where(weight[..., None] == 0, 0, x[images, *cells] * weight[..., None])
    return total


@reference_for(ops.GridSample)
def grid_sample(op: ops.GridSample, src: Value, grid: Value, dst: TensorInfo) -> Array:
    x, margin = to_nhwc(src.real, op.layout), 0 if op.align_corners else 0.5

    def mirrored(at: Array, size: int) -> Array:
        span = size - 1 + 2 * margin
        return np.nan_to_num(span - np.abs(np.fmod(np.abs(at + margin), 2 * span) - span) - margin)

    def position(at: Array, size: int) -> Array:
        at = (at.astype(np.float32) + 1) * (size - 1 + 2 * margin) / 2 - margin
        at = mirrored(at, size) if op.padding == "reflection" else at
        at = np.nan_to_num(at, nan=-3).clip(-3, size + 3)
        return np.rint(at) if op.mode == "nearest" else at

    def inside(cell: Array, size: int) -> Array:
        cell = mirrored(cell, size) if op.padding == "reflection" else cell
        return cell if op.padding == "zeros" else cell.clip(0, size - 1)

    positions = list(map(position, np.moveaxis(grid.stored, -1, 0)[::-1], x.shape[1:]))
    images = np.arange(len(x)).reshape(-1, *[1] * len(positions))
    return store(from_nhwc(_sampled(x, images, positions, op.mode, inside), op.layout), dst)


@reference_for(ops.CropResize)
def crop_resize(
    op: ops.CropResize, src: Value, boxes: Value, images: Value, dst: TensorInfo
) -> Array:
    x, numbers, positions = to_nhwc(src.real, op.layout), images.stored.reshape(-1, 1, 1), []
    found = (numbers >= 0) & (numbers < len(x))
    if not found.any():
        return np.full(dst.shape, op.fill, np.float32)
    for axis, (outputs, size) in enumerate(zip(size_pair(op.size), x.shape[1:], strict=False)):
        start, stop = (boxes.stored.astype(np.float32)[:, n, None] for n in (axis, axis + 2))
        steps = np.arange(outputs, dtype=np.float32) * ((stop - start) * (size - 1) / (outputs - 1))
        at = start * (size - 1) + steps if outputs != 1 else (start + stop) / 2 * (size - 1)
        at = np.expand_dims(at, 2 - axis)
        found = found & (at >= 0) & (at <= size - 1)
        at = np.nan_to_num(at).clip(0, size)
        positions.append(np.floor(at + 0.5) if op.mode == "nearest" else at)
    result = _sampled(x, numbers.clip(0, len(x) - 1), positions, op.mode, lambda cell, size: cell)
    return from_nhwc(np.where(found[..., None], result, op.fill), op.layout).astype(np.float32)
