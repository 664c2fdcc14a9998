"""The rule for BoxNms: which boxes are candidates, and how a selected box suppresses others."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32
from opslib._lowering.ir.formulas.quantization import real_value, stored_value, zero_if_nan
from opslib._lowering.ir.formulas.tracing import Expr, at_least, at_most, setting, trace, where
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.detection import Detections, Suppression
from opslib._lowering.ir.tensors import Tensor
from opslib.ops._boxes import GEOMETRIES, MAX_BOXES, Geometry
from ..dispatch import rule_for
from .boxes import stored_coordinate


@rule_for(ops.BoxNms)
def lower_box_nms(
    plan: Plan[Any],
    op: ops.BoxNms,
    scores: Tensor,
    boxes: Tensor,
    rois: Tensor,
    roi_scores: Tensor,
    classes: Tensor,
    indices: Tensor,
    count: Tensor,
    batch_splits: Tensor | None = None,
    image_sizes: Tensor | None = None,
) -> None:
    def admits(*values: Expr) -> Expr:
        size = [real_value(value, image_sizes.info) for value in values[4:]] if image_sizes else []
        return _admits(op, values[:4], size)

    def store_score(score: Expr) -> Expr:
        return stored_value(where(score > -math.inf, score, 0), roi_scores.info)

    is_soft, limit = op.method != "hard", op.limit or MAX_BOXES
    threshold = setting(op.score_threshold, FLOAT32)
    size_types = [image_sizes.dtype] * image_sizes.shape[1] if image_sizes else []
    plan.add(
        Suppression(
            scores,
            boxes,
            batch_splits,
            image_sizes,
            Detections(rois, roi_scores, classes, indices, count),
            classes=op._foreground(scores.info),
            class_limit=limit,
            limit=limit,
            is_soft=is_soft,
            is_packed=True,
            load_score=trace(lambda stored: real_value(stored, scores.info), scores.dtype),
            load_coordinate=trace(lambda stored: real_value(stored, boxes.info), boxes.dtype),
            is_eligible=trace(lambda score: score > threshold, FLOAT32),
            admits=trace(admits, *[FLOAT32] * 4, *size_types),
            rival=trace(partial(_rival, op), *[FLOAT32] * (8 + is_soft)),
            store_score=trace(store_score, FLOAT32),
            store_coordinate=trace(lambda real: stored_coordinate(real, rois.info), FLOAT32),
            store_image=trace(lambda image: image.to(FLOAT32).to(rois.dtype), INT32),
        )
    )


def exceeds(value: Expr, bound: Expr, *, or_equals: bool) -> Expr:
    return (value > bound) | value.eq(bound) if or_equals else value > bound


def is_finite(*box: Expr) -> Expr:
    return reduce(Expr.__and__, (abs(coordinate) < math.inf for coordinate in box))


def _sides(geometry: Geometry, box: Sequence[Expr]) -> list[Expr]:
    sides = [box[2] - box[0], box[3] - box[1]]
    return [side + 1 for side in sides] if geometry.counts_pixels else sides


def _admits(op: ops.BoxNms, box: Sequence[Expr], size: Sequence[Expr]) -> Expr:
    geometry = GEOMETRIES[op.convention]
    sides = _sides(geometry, box)
    tests = [is_finite(*box)]
    if op.min_size is not None:
        least = setting(op.min_size, FLOAT32)
        if len(size) == 3 and geometry.scales_min_size:
            least *= size[2]
        tests += [exceeds(side, least, or_equals=not geometry.drops_equal) for side in sides]
    if size:
        tests += [box[axis] + sides[axis] * 0.5 < size[1 - axis] for axis in range(2)]
    return reduce(Expr.__and__, tests)


def iou_of(geometry: Geometry, first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    common = [(at_least if n < 2 else at_most)(first[n], second[n]) for n in range(4)]
    width, height = (at_least(side, 0) for side in _sides(geometry, common))
    intersection = width * height
    areas = [Expr.__mul__(*_sides(geometry, box)) for box in (first, second)]
    return zero_if_nan(intersection / (areas[0] + areas[1] - intersection))


def _rival(op: ops.BoxNms, *values: Expr) -> Expr:
    geometry = GEOMETRIES[op.convention]
    iou = iou_of(geometry, values[:4], values[4:8])
    threshold = setting(op.iou_threshold, FLOAT32)
    overlaps = exceeds(iou, threshold, or_equals=geometry.drops_equal)
    if op.method == "hard":
        return overlaps
    score = values[8]
    if op.method == "gaussian":
        score *= (-(iou * iou) / setting(op.sigma, FLOAT32)).apply("exp_nonpositive")
    else:
        score = where(overlaps, score * (1 - iou if op.method == "linear" else 0), score)
    return where(exceeds(score, setting(op.min_score, FLOAT32), or_equals=True), score, -math.inf)
