"""GenerateProposals on a detector's feature map, and the same algorithm in NumPy."""

import math
from collections.abc import Iterator

import numpy as np

from opslib import TensorInfo, ops
from .case import Array, Case, Entry

HEIGHT, WIDTH, STRIDE = 50, 76, 16


def cases() -> Iterator[Case]:
    nhwc = _network_outputs()
    for layout, order in (("nhwc", (0, 1, 2, 3)), ("nchw", (0, 3, 1, 2))):
        given = nhwc | {slot: nhwc[slot].transpose(order).copy() for slot in ("scores", "deltas")}
        yield Case(
            f"proposals {HEIGHT}x{WIDTH}x15 {layout}",
            ops.GenerateProposals(1 / STRIDE, layout=layout),
            {slot: TensorInfo.of(array) for slot, array in given.items()},
            constants=("anchors",),
            given=given,
        )


def _network_outputs() -> dict[str, Array]:
    """Scores peak around a few objects, so that the best boxes overlap as real ones do."""
    rng = np.random.default_rng(0)
    halves = [
        (side * r, side / r) for side in (16, 32, 64, 128, 256) for r in (0.5**0.5, 1, 2**0.5)
    ]
    anchors = np.array([(-x, -y, x, y) for x, y in halves]).round() + STRIDE // 2
    y, x = np.indices((HEIGHT, WIDTH))[..., None]
    nearness = np.zeros((HEIGHT, WIDTH, len(anchors)))
    for row, column, size in rng.uniform(0, (HEIGHT, WIDTH, 4), (12, 3)):
        distance = ((y - row) ** 2 + (x - column) ** 2) / 4**size
        misfit = (np.arange(len(anchors)) // 3 - size) ** 2
        nearness = np.maximum(nearness, np.exp(-distance - misfit / 2))
    logits = 10 * nearness - 6 + rng.standard_normal(nearness.shape)
    arrays = {
        "scores": 1 / (1 + np.exp(-logits[None])),
        "deltas": rng.normal(0, 0.1, (1, HEIGHT, WIDTH, 4 * len(anchors))),
        "anchors": anchors,
        "image_sizes": np.array([[HEIGHT * STRIDE, WIDTH * STRIDE, 1]]),
    }
    return {slot: array.astype(np.float32) for slot, array in arrays.items()}


def numpy_entries(case: Case, threads: int) -> Iterator[Entry]:
    """For the cases above: one image, in the default convention. NumPy uses one thread."""
    op = getattr(case, "op", None)
    if isinstance(op, ops.GenerateProposals):

        def run() -> Array:
            return _propose(op, **case.inputs)

        yield Entry(run, run)


def _propose(
    op: ops.GenerateProposals, scores: Array, deltas: Array, anchors: Array, image_sizes: Array
) -> Array:
    if op.layout == "nchw":
        scores, deltas = scores.transpose(0, 2, 3, 1), deltas.transpose(0, 2, 3, 1)
    flat = scores.ravel()
    best = np.argpartition(flat, -op.pre_nms_limit)[-op.pre_nms_limit :]
    best = best[np.lexsort((best, -flat[best]))]

    # Only the best anchors are decoded, with each coordinate in a contiguous row.
    y, x, anchor = np.unravel_index(best, scores.shape[1:])
    changes = deltas[0].reshape(*scores.shape[1:], 4)[y, x, anchor].T.copy()
    corners = anchors.T.take(anchor, axis=1)
    sides = corners[2:] - corners[:2] + 1
    centers = corners[:2] + np.array([x, y], np.float32) * STRIDE + sides / 2 + changes[:2] * sides
    halves = sides * np.exp(np.minimum(changes[2:], math.log(1000 / 16))) / 2
    height, width, scale = image_sizes[0]
    edges = np.array([[width], [height]]) - 1
    low, high = (centers - halves).clip(0, edges), (centers + halves).clip(0, edges)
    is_large = (high - low + 1 >= op.min_size * scale).all(axis=0)
    boxes = np.concatenate([low, high]).compress(is_large, axis=1)

    kept = _suppress(boxes, op.iou_threshold, op.post_nms_limit)
    rois = np.zeros((op.post_nms_limit, 5), np.float32)
    rois[: len(kept), 1:] = boxes[:, kept].T
    return rois


def _suppress(boxes: Array, threshold: float, limit: int) -> list[int]:
    """Greedy. A mask of the living is cheaper than compacting the arrays after each selection."""
    x1, y1, x2, y2 = boxes[0], boxes[1], boxes[2] + 1, boxes[3] + 1
    areas = (x2 - x1) * (y2 - y1)
    alive = np.ones(len(areas), bool)
    kept: list[int] = []
    best = 0
    while len(kept) < limit and alive[best:].any():
        best += int(alive[best:].argmax())
        kept.append(best)
        width = np.minimum(x2[best:], x2[best]) - np.maximum(x1[best:], x1[best])
        height = np.minimum(y2[best:], y2[best]) - np.maximum(y1[best:], y1[best])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        alive[best:] &= shared <= threshold * (areas[best:] + areas[best] - shared)
    return kept
