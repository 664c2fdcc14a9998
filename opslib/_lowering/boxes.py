"""Anchors, the choice of the best ones, box decoding and RoiAlign."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ops
from .._tensor_info import FLOAT32, INT32, TensorInfo
from ..ops._boxes import GEOMETRIES, scale_pair
from ..ops._sliding import pair
from ..ops.boxes import cell_counts
from ..ops.proposals import BestAnchors, FirstColumns
from ..ops.roi_align import MAX_COORDINATE, sample_counts
from .box_tasks import Bins, BoxDecoding, RoiSampling
from .formula import Expr, Formula, at_least, at_most, clamp, setting, trace, where
from .gather import fill, take_rows
from .movement import as_nhwc, written_as_nhwc
from .plan import Plan, Tensor, temporary
from .quantization import real_value, stored_value, stored_value_away
from .tasks import Border, Copy, Map
from .top_k import rank_scores


def stored_coordinate(real: Expr, info: TensorInfo) -> Expr:
    return stored_value_away(real, info) if info.quantization else real.to(info.dtype)


def image_formula(rois: Tensor, images: int) -> Formula:
    def image(stored: Expr) -> Expr:
        index = stored.to(FLOAT32)
        below = where(index < setting(images, FLOAT32), index, -1)
        return where(below < 0, -1, below).to(INT32)

    return trace(image, rois.dtype)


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


def lower_first_columns(plan: Plan[Any], op: FirstColumns, src: Tensor, dst: Tensor) -> None:
    plan.add(Copy(src, dst, (src.shape[1], 1)))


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
    batch_index = np.zeros((images, 1, 5), FLOAT32)
    batch_index[:, 0, 0] = np.arange(images)
    add = trace(Expr.__add__, FLOAT32, FLOAT32)
    plan.add(Map(add, (padded, batch_index), rois.viewed(padded.shape)))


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


def lower_roi_align(
    plan: Plan[Any], op: ops.RoiAlign, src: Tensor, rois: Tensor, dst: Tensor
) -> None:
    image = image_formula(rois, src.shape[0])
    rows, columns = (_bins(op, rois, axis) for axis in range(2))
    load = trace(lambda stored: real_value(stored, src.info), src.dtype)
    finish = trace(lambda mean: stored_value(mean, dst.info), FLOAT32)
    nhwc = as_nhwc(plan, src, op.layout)
    with written_as_nhwc(plan, dst, op.layout) as out:
        plan.add(RoiSampling(nhwc, rois, out, image, rows, columns, load, finish))


def _bins(op: ops.RoiAlign, rois: Tensor, axis: int) -> Bins:
    scale = setting(scale_pair(op.spatial_scale)[axis], FLOAT32)
    ratio = sample_counts(op.sampling_ratio)[axis]

    def in_cells(end: Expr) -> Expr:
        return real_value(end, rois.info) * scale

    def start(low: Expr, high: Expr) -> Expr:
        return in_cells(low) - 0.5 if op.aligned else in_cells(low)

    def size(low: Expr, high: Expr) -> Expr:
        extent = (real_value(high, rois.info) - real_value(low, rois.info)) * scale
        return (extent if op.aligned else at_least(extent, 1)) / pair(op.size)[axis]

    def samples(low: Expr, high: Expr) -> Expr:
        count = (
            setting(ratio, FLOAT32) if ratio else at_least(-(-size(low, high)).apply("floor"), 0)
        )
        is_near = (abs(in_cells(low)) < MAX_COORDINATE) & (abs(in_cells(high)) < MAX_COORDINATE)
        return where(is_near & (abs(size(low, high)) < math.inf), count, 0)

    return Bins(*(trace(part, rois.dtype, rois.dtype) for part in (start, size, samples)))
