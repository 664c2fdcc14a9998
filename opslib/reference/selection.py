"""The references of finding positions."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from ._values import Value, reference_for
from ._windows import from_nhwc, taps, to_nhwc


@reference_for(ops.NonZero)
def nonzero(
    op: ops.NonZero, src: Value, indices: TensorInfo, count: TensorInfo
) -> tuple[Array, ...]:
    found, result = np.argwhere(src.centered != 0), np.zeros(indices.shape, np.int64)
    result[:, : len(found)] = found.T
    return result, np.array(len(found), np.int64)


@reference_for(ops.NonMaxSuppression)
def suppression(
    op: ops.NonMaxSuppression, boxes: Value, scores: Value, selected: TensorInfo, count: TensorInfo
) -> tuple[Array, ...]:
    """Overlaps are defined in float32."""
    a, b = np.split(boxes.stored.astype(np.float32), 2, -1)
    half = (b / 2).astype(np.float32)
    a, b = (a - half, a + half) if op.centered else (a, b)
    lows, highs, rows = np.minimum(a, b), np.maximum(a, b), []
    least = -np.inf if op.score_threshold is None else op.score_threshold
    for image, label in np.ndindex(scores.info.shape[:2]):
        low, high, own = lows[image], highs[image], scores.real[image, label]
        areas, order = (high - low).prod(1), np.argsort(-own, kind="stable")
        left = order[((own > least) & np.isfinite([low, high]).all((0, 2)))[order]]
        for _ in range(min(op.limit, len(left))):
            if len(left):
                best, left = left[0], left[1:]
                sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
                common = np.maximum(sides, 0).prod(1)
                left = left[~(common / (areas[best] + areas[left] - common) > op.iou_threshold)]
                rows.append((image, label, best))
    result = np.zeros(selected.shape, np.int64)
    result[: len(rows)] = np.reshape(rows, (-1, 3))
    return result, np.array(len(rows), np.int64)


@reference_for(ops.InTopK)
def in_top_k(op: ops.InTopK, scores: Value, targets: Value, dst: TensorInfo) -> Array:
    pairs = zip(scores.centered, targets.stored.tolist(), strict=True)
    return np.array(
        [0 <= n < len(x) and x[n] == x[n] and (x > x[n]).sum() < op.k for x, n in pairs], bool
    )


@reference_for(ops.ArgMaxPool2d)
def arg_pool(
    op: ops.ArgMaxPool2d, src: Value, dst: TensorInfo, indices: TensorInfo
) -> tuple[Array, ...]:
    (rows, columns), x = op._pooling()._axes(src.info), to_nhwc(src.stored, op.layout)
    # Equal elements share a level, NaN has the highest, and padding is 0.
    levels = (
        np.unique(to_nhwc(src.centered, op.layout), return_inverse=True)[1].reshape(x.shape) + 1
    )
    cells = np.broadcast_to(np.arange(rows.size * columns.size).reshape(rows.size, -1, 1), x.shape)
    ranks, *windows = (
        np.stack([tap for *_, tap in taps(y, rows, columns)]) for y in (levels, x, cells)
    )
    best, places = (np.take_along_axis(y, ranks.argmax(0)[None], 0)[0] for y in windows)
    return from_nhwc(best, op.layout), from_nhwc(places.astype(np.int32), op.layout)
