"""The rules for RoiAlign and RoiPool."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32, zero_points
from opslib._lowering.ir.formulas.folds import accumulation, store_selected
from opslib._lowering.ir.formulas.quantization import plus_half_away, real_value, stored_value
from opslib._lowering.ir.formulas.tracing import Expr, at_least, clamp, setting, trace, where
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.detection import Bins, Cells, RoiPooling, RoiSampling
from opslib._lowering.ir.tensors import Tensor
from opslib.ops._boxes import scale_pair
from opslib.ops._checks import channels_last
from opslib.ops._sliding import pair
from opslib.ops.detection import MAX_COORDINATE, sample_counts
from ..dispatch import rule_for
from ..movement import as_nhwc, written_as_nhwc
from .boxes import image_formula


@rule_for(ops.RoiAlign)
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


@rule_for(ops.RoiPool)
def lower_roi_pool(
    plan: Plan[Any], op: ops.RoiPool, src: Tensor, rois: Tensor, dst: Tensor
) -> None:
    images, *plane, _ = channels_last(src.shape, op.layout)
    image = image_formula(rois, images)
    rows, columns = (_cells(op, rois, axis, extent) for axis, extent in enumerate(plane))
    load = trace(accumulation("max", src.info, 1).load, src.dtype)
    finish = trace(lambda peak: store_selected(peak, src.info, dst.info), load.dtype)
    zero = np.array(zero_points(src.info), load.dtype)
    nhwc = as_nhwc(plan, src, op.layout)
    with written_as_nhwc(plan, dst, op.layout) as out:
        plan.add(RoiPooling(nhwc, rois, out, image, rows, columns, load, finish, zero))


def _cells(op: ops.RoiPool, rois: Tensor, axis: int, extent: int) -> Cells:
    scale = setting(scale_pair(op.spatial_scale)[axis], FLOAT32)
    bins = setting(pair(op.size)[axis], FLOAT32)

    def edge(number: Expr, *stored: Expr, rounds_up: bool) -> Expr:
        ends = [real_value(end, rois.info) * scale for end in stored]
        is_near = (abs(ends[0]) < MAX_COORDINATE) & (abs(ends[1]) < MAX_COORDINATE)
        low, high = (where(is_near, plus_half_away(x), 0).to(INT32) for x in ends)
        offset = number.to(FLOAT32) * (at_least(high - low + 1, 1).to(FLOAT32) / bins)
        cells = -(-offset).apply("floor") if rounds_up else offset
        return where(is_near, clamp(low + cells.to(INT32), 0, setting(extent, INT32)), 0)

    types = INT32, rois.dtype, rois.dtype
    return Cells(
        trace(lambda number, *ends: edge(number, *ends, rounds_up=False), *types),
        trace(lambda number, *ends: edge(number + 1, *ends, rounds_up=True), *types),
    )
