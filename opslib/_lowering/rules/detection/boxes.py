"""The rules for ComputeAnchors, BoxTransform and GenerateProposals."""

from dataclasses import replace
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32, TensorInfo
from opslib._lowering.ir.formulas.quantization import real_value, stored_value_away
from opslib._lowering.ir.formulas.tracing import (
    Expr,
    Formula,
    at_most,
    clamp,
    setting,
    trace,
    where,
)
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.detection import BoxDecoding
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tasks.movement import Border
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._boxes import GEOMETRIES, scale_pair
from opslib.ops.detection import BestAnchors, cell_counts
from ..dispatch import lower, rule_for
from ..indexing import fill, rank_scores, take_rows
from ..movement import lower_range


def stored_coordinate(real: Expr, info: TensorInfo) -> Expr:
    return stored_value_away(real, info) if info.quantization else real.to(info.dtype)


def image_formula(rois: Tensor, images: int) -> Formula:
    def image(stored: Expr) -> Expr:
        index = stored.to(FLOAT32)
        below = where(index < setting(images, FLOAT32), index, -1)
        return where(below < 0, -1, below).to(INT32)

    return trace(image, rois.dtype)


@rule_for(ops.ComputeAnchors)
def lower_anchors(plan: Plan[Any], op: ops.ComputeAnchors, src: Tensor, dst: Tensor) -> None:
    height, width = cell_counts(op.size)
    down, across = np.zeros((height, 1, 1, 4), FLOAT32), np.zeros((width, 1, 4), FLOAT32)
    with np.errstate(all="ignore"):
        strides = 1 / np.array(scale_pair(op.spatial_scale), FLOAT32)
        down[..., 1::2] = np.arange(height, dtype=FLOAT32).reshape(-1, 1, 1, 1) * strides[0]
        across[..., 0::2] = np.arange(width, dtype=FLOAT32).reshape(-1, 1, 1) * strides[1]

    def moved(anchor: Expr, y: Expr, x: Expr) -> Expr:
        return stored_coordinate(real_value(anchor, src.info) + (y + x), dst.info)

    formula = trace(moved, src.dtype, FLOAT32, FLOAT32)
    plan.add(Map(formula, (src, down, across), dst.viewed((height, width, *src.shape))))


@rule_for(BestAnchors)
def lower_best_anchors(
    plan: Plan[Any],
    op: BestAnchors,
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    best_scores: Tensor,
    best_deltas: Tensor,
    rois: Tensor,
    batch_splits: Tensor,
) -> None:
    images, total, _ = scores.shape
    fill(plan, batch_splits, op.count)
    if not op.count:
        return

    column = TensorInfo((images, total), scores.dtype, scores.info.quantization)
    best = rank_scores(plan, replace(scores, info=column), op.count)
    boxes, padded = (temporary(TensorInfo((*best.shape, width), FLOAT32)) for width in (4, 5))
    take_rows(plan, scores, best, best_scores)
    take_rows(plan, deltas, best, best_deltas)
    take_rows(plan, anchors.viewed((1, total, 4)), best, boxes)

    plan.add(Border(boxes, padded, (0, 0, 1), "constant", np.zeros((), FLOAT32)))
    numbers = temporary(TensorInfo((images,), FLOAT32))
    lower_range(plan, ops.Range(0, images, dtype=FLOAT32), numbers)
    sources = padded, numbers.viewed((images, 1, 1)), np.eye(1, 5, dtype=FLOAT32)
    add = trace(lambda box, image, is_first: box + image * is_first, *[FLOAT32] * 3)
    plan.add(Map(add, sources, rois.viewed(padded.shape)))


@rule_for(ops.BoxTransform)
def lower_box_transform(
    plan: Plan[Any],
    op: ops.BoxTransform,
    boxes: Tensor,
    deltas: Tensor,
    dst: Tensor,
    image_sizes: Tensor | None = None,
) -> None:
    geometry = GEOMETRIES[op.convention]
    cap = geometry.max_size_delta if op.max_size_delta is None else op.max_size_delta
    weights = [setting(weight, FLOAT32) for weight in op.weights]

    def decode(column: Expr, low: Expr, high: Expr, shift: Expr, growth: Expr, *row: Expr) -> Expr:
        is_x = (column & 1).eq(0)
        size = [real_value(value, image_sizes.info) for value in row] if image_sizes else []
        scale = size[2] if len(size) == 3 else None
        low, high = (real_value(end, boxes.info) for end in (low, high))
        if scale is not None:
            low, high = low / scale, high / scale
        shift = real_value(shift, deltas.info) / where(is_x, *weights[:2])
        growth = real_value(growth, deltas.info) / where(is_x, *weights[2:])

        side = high - low + int(geometry.counts_pixels)
        center = low + side * 0.5 + shift * side
        half = at_most(growth, setting(cap, FLOAT32)).apply("exp") * side * 0.5
        result = where(column < 2, center - half, center + half - geometry.corner_correction)
        if size:
            edge = where(is_x, size[1], size[0])
            edge = edge if scale is None else edge / scale
            if geometry.counts_pixels:
                edge = (edge + 0.5).apply("floor") - 1
            result = clamp(result, 0, edge)
        if scale is not None and op.apply_scale:
            result *= scale
        return stored_coordinate(result, dst.info)

    image, size_types = None, []
    if image_sizes is not None:
        size_types = [image_sizes.dtype] * image_sizes.shape[1]
        if boxes.shape[1] == 5:
            image = image_formula(boxes, image_sizes.shape[0])
    formula = trace(decode, INT32, *[boxes.dtype] * 2, *[deltas.dtype] * 2, *size_types)
    shape = deltas.shape[0], deltas.shape[1] // 4, 4
    plan.add(
        BoxDecoding(boxes, deltas.viewed(shape), image_sizes, dst.viewed(shape), image, formula)
    )


@rule_for(ops.GenerateProposals)
def lower_proposals(plan: Plan[Any], op: ops.GenerateProposals, /, **tensors: Tensor) -> None:
    lower(plan, op._expanded({slot: x.info for slot, x in tensors.items()}), tensors)
