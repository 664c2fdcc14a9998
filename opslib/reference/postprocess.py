"""DetectionPostprocess, an image at a time."""

import numpy as np

from .._arrays import Array
from .._tensor_info import FLOAT32, TensorInfo
from ..ops.postprocess import DetectionPostprocess
from .boxes import ious_of
from .values import Value


def decoded(op: DetectionPostprocess, deltas: Value, anchors: Value) -> Array:
    changes, sides = deltas.real[..., :4] / op.weights, anchors.real[:, 2:]
    centers = anchors.real[:, :2] + changes[..., :2] * sides
    # The factor overflows where float32 does.
    halves = np.exp(changes[..., 2:]).astype(FLOAT32) * sides / 2
    return np.concatenate([centers - halves, centers + halves], axis=-1).astype(FLOAT32)


def _select(op: DetectionPostprocess, scores: Array, boxes: Array, limit: int) -> list[int]:
    is_nnapi = op.convention == "nnapi"
    passes = scores > op.score_threshold if is_nnapi else scores >= op.score_threshold
    rows = np.flatnonzero(passes & (scores > -np.inf) & np.isfinite(boxes).all(axis=1))
    selected: list[int] = []
    while len(rows) and len(selected) < limit:
        selected.append(best := rows[np.argmax(scores[rows])])
        ious = ious_of(boxes[best], boxes[rows], 0)
        overlaps = ious >= op.iou_threshold if is_nnapi else ious > op.iou_threshold
        rows = rows[~overlaps & (rows != best)]
    return selected


def _detect(op: DetectionPostprocess, scores: Array, boxes: Array) -> list[tuple[int, int]]:
    """The anchor and the class of each row of the result."""
    if op.method == "regular":
        found = [
            (row, label)
            for label, column in enumerate(scores.T)
            for row in _select(op, column, boxes, op.class_limit)
        ]
        return sorted(found, key=lambda place: -scores[place])[: op.limit]
    ranked = np.where(np.isnan(scores), -np.inf, scores)
    return [
        (row, label)
        for row in _select(op, ranked.max(axis=1), boxes, op.limit)
        for label in np.argsort(-ranked[row], kind="stable")[: op.classes_per_box]
    ]


def detection_postprocess(
    op: DetectionPostprocess, scores: Value, deltas: Value, anchors: Value, **outputs: TensorInfo
) -> tuple[Array, ...]:
    boxes, box_scores, classes, count = (np.zeros(x.shape, x.dtype) for x in outputs.values())
    foreground = scores.real[..., int(op.has_background) :]
    for image, corners in enumerate(decoded(op, deltas, anchors)):
        found = _detect(op, foreground[image], corners)
        count[image] = len(found)
        for place, (row, label) in enumerate(found):
            boxes[image, place] = corners[row]
            box_scores[image, place] = foreground[image, row, label]
            classes[image, place] = label + op.first_label
    return boxes, box_scores, classes, count
