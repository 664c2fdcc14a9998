"""The rules for finding positions."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.sizes import largest, require_fixed
from opslib._core.tensor_info import FLOAT32, FLOATS, INT32, INT64, TensorInfo, kind_of, zero_points
from opslib.ops._boxes import GEOMETRIES
from opslib.ops._sliding import require_one_dimension
from ..ir.formulas.folds import rank_of
from ..ir.formulas.tracing import Expr, literal, setting, trace, where
from ..ir.plan import Plan
from ..ir.strides import dense_strides
from ..ir.tasks.detection import Detections, Suppression
from ..ir.tasks.pooling import Pool
from ..ir.tensors import Tensor, temporary
from .detection.suppression import iou_of, is_finite
from .dispatch import applied, rule_for
from .elementwise import map_into, mapped
from .indexing import fill, take_along
from .movement import as_nhwc, counting, flat_planes, permuted, written_as_nhwc
from .reductions import reduced
from .scatter import scatter


@rule_for(ops.NonZero)
def lower_nonzero(
    plan: Plan[Any], op: ops.NonZero, src: Tensor, indices: Tensor, count: Tensor
) -> None:
    size, bits = src.info.size, np.dtype(f"u{src.dtype.itemsize}")
    if not largest(size):
        fill(plan, count, 0)
        return

    def flag(x: Expr) -> Expr:
        # A float's sign is shifted out, so that -0 is zero too.
        x = x << 1 if kind_of(src.dtype) == "f" else x
        return (~x.eq(setting(zero_points(src.info).astype(bits), bits))).to(INT64)

    flags = mapped(plan, flag, src.viewed((1, size), bits))
    applied(plan, ops.Reduce("sum"), src=flags, dst=count)
    places = applied(plan, ops.CumSum(axis=1), src=flags)
    targets = mapped(plan, lambda flag, place: flag * place - 1, flags, places)
    found = indices.viewed((size,)) if src.info.ndim == 1 else temporary(TensorInfo((size,), INT64))
    scatter(
        plan, applied(plan, ops.Fill((size,), dtype=INT64)), targets, counting(plan, size), found
    )
    for axis, stride in enumerate(dense_strides(src.shape) if src.info.ndim > 1 else ()):

        def coordinate(place: Expr, stride: int = stride, size: int = src.shape[axis]) -> Expr:
            line, length = place.apply("quotient", setting(stride, INT64)), setting(size, INT64)
            return line - line.apply("quotient", length) * length

        map_into(plan, coordinate, [found], indices.viewed((size,)).shifted(axis * size))


def _corners(plan: Plan[Any], boxes: Tensor, centered: bool) -> Tensor:
    """A float32 matrix with the lower corner of each box, and then the upper one."""

    def end(first: Expr, second: Expr, is_upper: Expr) -> Expr:
        a, b = first.to(FLOAT32), second.to(FLOAT32)
        a, b = (a - b * 0.5, a + b * 0.5) if centered else (a, b)
        return where(is_upper, a.apply("maximum", b), a.apply("minimum", b))

    rows = boxes.info.size // 4
    halves, ends = (
        permuted(plan, boxes.viewed((rows, 4)), (1, 0)).viewed((2 * rows,)),
        temporary(TensorInfo((2, 2 * rows), FLOAT32)),
    )
    map_into(plan, end, [halves, halves.shifted(2 * rows), np.array([[False], [True]])], ends)
    return permuted(plan, ends.viewed((4, rows)), (1, 0))


@rule_for(ops.NonMaxSuppression)
def lower_suppression(
    plan: Plan[Any],
    op: ops.NonMaxSuppression,
    boxes: Tensor,
    scores: Tensor,
    selected: Tensor,
    count: Tensor,
) -> None:
    (images, classes, rows), most = scores.shape, selected.shape[0]
    require_fixed(classes)
    if not largest(most):
        fill(plan, count, 0)
        return

    def overlaps(*corners: Expr) -> Expr:
        return iou_of(GEOMETRIES["nnapi"], corners[:4], corners[4:]) > setting(
            op.iou_threshold, FLOAT32
        )

    found = Detections(
        rois=temporary(TensorInfo((most, 5), FLOAT32)),
        scores=temporary(TensorInfo((most,), FLOAT32)),
        classes=temporary(TensorInfo((most,), INT32)),
        indices=temporary(TensorInfo((most,), INT32)),
        counts=temporary(TensorInfo((images,), INT32)),
    )
    splits, as_is = temporary(found.counts.info), trace(lambda x: x, FLOAT32)
    map_into(plan, lambda x: x + setting(rows, INT32), [np.zeros((), INT32)], splits)
    least = setting(-math.inf if op.score_threshold is None else op.score_threshold, FLOAT32)
    limit = min(op.limit, largest(rows))
    task = Suppression(
        permuted(plan, scores, (0, 2, 1)).viewed((images * rows, classes)),
        _corners(plan, boxes, op.centered),
        splits,
        None,
        found,
        classes=range(classes),
        class_limit=limit,
        limit=limit * classes,
        is_soft=False,
        is_packed=True,
        load_score=trace(lambda x: x.to(FLOAT32), scores.dtype),
        load_coordinate=as_is,
        is_eligible=trace(lambda score: score > least, FLOAT32),
        admits=trace(is_finite, *[FLOAT32] * 4),
        rival=trace(overlaps, *[FLOAT32] * 8),
        store_score=as_is,
        store_coordinate=as_is,
        store_image=trace(lambda image: image.to(FLOAT32), INT32),
    )
    plan.add(task)
    length = setting(rows, INT32)
    image = mapped(plan, lambda row: row.apply("quotient", length).to(INT64), found.indices)
    box = mapped(
        plan, lambda row, image: row.to(INT64) - image * length.to(INT64), found.indices, image
    )
    label = mapped(plan, lambda x: x.to(INT64), found.classes)
    applied(plan, ops.Stack(1, count=3), src0=image, src1=label, src2=box, dst=selected)
    map_into(plan, lambda x: x.to(INT64), [reduced(plan, "sum", found.counts, 0).viewed(())], count)


@rule_for(ops.InTopK)
def lower_in_top_k(
    plan: Plan[Any], op: ops.InTopK, scores: Tensor, targets: Tensor, dst: Tensor
) -> None:
    def number(x: Expr) -> Expr:
        return x.to(FLOAT32) if x.dtype in FLOATS else x

    def is_within(target: Expr, own: Expr, rivals: Expr) -> Expr:
        is_class = (target > -1) & (target < setting(scores.shape[1], INT64))
        return is_class & number(own).eq(number(own)) & (rivals.to(INT64) < setting(op.k, INT64))

    column = (dst.info.size, 1)
    indices = mapped(plan, lambda x: x.to(INT64), targets.viewed(column))
    own = applied(plan, ops.GatherElements(1), src=scores, indices=indices)
    beats = mapped(plan, lambda x, own: (number(x) > number(own)).to(INT32), scores, own)
    map_into(plan, is_within, [indices, own, reduced(plan, "sum", beats, 1)], dst.viewed(column))


@rule_for(ops.ArgMaxPool2d)
def lower_arg_pool(
    plan: Plan[Any], op: ops.ArgMaxPool2d, src: Tensor, dst: Tensor, indices: Tensor
) -> None:
    """This pools int64 keys, with a cell's rank above and its inverted position below."""
    rows, columns = op._pooling()._axes(src.info)
    images, last = as_nhwc(plan, src, op.layout), literal(2**31 - 1, INT32)
    require_fixed(images.shape[-1])
    require_one_dimension(rows, columns)
    cells = counting(plan, rows.size * columns.size).viewed((rows.size, columns.size, 1))
    keys = mapped(
        plan, lambda x, cell: rank_of(x).to(INT64) << 32 | last.to(INT64) - cell, images, cells
    )
    formulas = (
        trace(lambda x: x, INT64),
        trace(lambda key, count: last - key.to(INT32), INT64, FLOAT32),
    )
    with written_as_nhwc(plan, indices, op.layout) as out:
        plan.add(Pool(keys, out, rows, columns, "max", *formulas, count_padding=False))
    src, indices, dst = (flat_planes(x, op.layout) for x in (src, indices, dst))
    take_along(plan, src, indices, dst, op.layout.index("h"))
