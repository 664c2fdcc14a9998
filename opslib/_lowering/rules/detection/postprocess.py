"""DetectionPostprocess: decoding and suppression, with rankings and gathers around them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from opslib import ops
from opslib._core.sizes import require_fixed
from opslib._core.tensor_info import FLOAT32, INT32, DType, TensorInfo
from opslib._lowering.ir.formulas.quantization import real_value
from opslib._lowering.ir.formulas.tracing import Expr, setting, trace, where
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.detection import BoxDecoding, Detections, Suppression
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tasks.movement import Border, Copy
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._boxes import GEOMETRIES
from ..dispatch import rule_for
from ..indexing import fill, lowest_if_nan, rank_scores, take_along, take_rows
from .suppression import exceeds, iou_of, is_finite


class _Results(NamedTuple):
    boxes: Tensor
    box_scores: Tensor
    classes: Tensor
    counts: Tensor


@rule_for(ops.DetectionPostprocess)
def lower_postprocess(
    plan: Plan[Any],
    op: ops.DetectionPostprocess,
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    **outputs: Tensor,
) -> None:
    require_fixed(scores.shape[1:], deltas.shape[1:])
    if not anchors.info.size:
        for output in outputs.values():
            fill(plan, output, 0)
        return
    results = _Results(*(outputs[slot] for slot in op._slots.outputs))
    choose = _choose_by_best_class if op.method == "fast" else _choose_in_each_class
    choose(plan, op, scores, _decoded(plan, op, deltas, anchors), results)


def _decoded(
    plan: Plan[Any], op: ops.DetectionPostprocess, deltas: Tensor, anchors: Tensor
) -> Tensor:
    """A float32 box for each anchor of each image."""
    images, rows, pitch = deltas.shape
    weights = [setting(weight, FLOAT32) for weight in op.weights]

    def decode(column: Expr, center: Expr, side: Expr, shift: Expr, growth: Expr) -> Expr:
        is_y = (column & 1).eq(0)
        center, side = (real_value(value, anchors.info) for value in (center, side))
        center += real_value(shift, deltas.info) / where(is_y, *weights[:2]) * side
        factor = (real_value(growth, deltas.info) / where(is_y, *weights[2:])).apply("exp")
        half = factor * 0.5 * side
        return where(column < 2, center - half, center + half)

    def four_columns(src: Tensor, strides: tuple[int, ...]) -> Tensor:
        if src.info.size == images * rows * 4:
            return src
        dst = temporary(TensorInfo((images, rows, 4), src.dtype))
        plan.add(Copy(src, dst, strides))
        return dst

    starts = four_columns(anchors, (0, 4, 1)).viewed((images * rows, 4))
    changes = four_columns(deltas, (rows * pitch, pitch, 1)).viewed((images * rows, 1, 4))
    boxes = temporary(TensorInfo(changes.shape, FLOAT32))
    formula = trace(decode, INT32, *[anchors.dtype] * 2, *[deltas.dtype] * 2)
    plan.add(BoxDecoding(starts, changes, None, boxes, None, formula))
    return boxes.viewed(starts.shape)


def _choose_in_each_class(
    plan: Plan[Any], op: ops.DetectionPostprocess, scores: Tensor, boxes: Tensor, dst: _Results
) -> None:
    classes = op._foreground(scores.info)
    found = _suppress(plan, op, scores, boxes, classes, dst.boxes.dtype, dst.counts)
    images, kept = found.scores.shape
    order = rank_scores(plan, found.scores, kept)
    best, labels = temporary(found.scores.info), temporary(found.classes.info)
    take_along(plan, found.scores, order, best, 1)
    take_along(plan, found.classes, order, labels, 1)
    with _leading_rows(plan, dst.boxes, (images, kept, 4)) as out:
        take_rows(plan, found.rois, order, out, first_column=1)
    _write_classes(plan, best, best, labels, op.first_label - classes.start, dst)


def _choose_by_best_class(
    plan: Plan[Any], op: ops.DetectionPostprocess, scores: Tensor, boxes: Tensor, dst: _Results
) -> None:
    images, rows, columns = scores.shape
    classes = op._foreground(scores.info)
    each = min(op.classes_per_box, len(classes))

    def if_foreground(stored: Expr, column: Expr) -> Expr:
        score = lowest_if_nan(real_value(stored, scores.info))
        return where(column < setting(classes.start, INT32), -math.inf, score)

    peaks = temporary(TensorInfo((images, rows, 1), FLOAT32))
    load = trace(if_foreground, scores.dtype, INT32)
    plan.add(Reduction(scores, peaks, frozenset({2}), "max", load, trace(lambda x: x, FLOAT32)))
    count = dst.counts if each == 1 else temporary(dst.counts.info)
    found = _suppress(plan, op, peaks, boxes, range(1), dst.boxes.dtype, count)
    if each > 1:
        plan.add(Map(trace(lambda n: n * setting(each, INT32), INT32), (count,), dst.counts))

    kept = found.scores.shape[1]
    with _leading_rows(plan, dst.boxes, (images, kept, each, 4)) as out:
        plan.add(Copy(found.rois.shifted(1), out, (kept * 5, 5, 0, 1)))
    own, best = (
        temporary(TensorInfo((images, kept, width), scores.dtype, scores.info.quantization))
        for width in (len(classes), each)
    )
    table = scores.viewed((1, images * rows, columns))
    take_rows(plan, table, found.indices, own, first_column=classes.start)
    labels = rank_scores(plan, own, each).viewed(best.shape)
    take_along(plan, own, labels, best, 2)
    _write_classes(plan, found.scores.viewed((images, kept, 1)), best, labels, op.first_label, dst)


def _suppress(
    plan: Plan[Any],
    op: ops.DetectionPostprocess,
    scores: Tensor,
    boxes: Tensor,
    classes: range,
    box_type: DType,
    count: Tensor,
) -> Detections:
    """The detections, with an axis for the image. Rows that hold none have a score of -inf."""
    images, rows, columns = scores.shape
    class_limit = min(op.limit, rows, op.class_limit if op.method == "regular" else rows)
    kept = min(op.limit, class_limit * len(classes))
    splits = None
    if images != 1:
        splits = temporary(count.info)
        fill(plan, splits, rows)

    def is_eligible(score: Expr) -> Expr:
        threshold = setting(op.score_threshold, FLOAT32)
        return exceeds(score, threshold, or_equals=op.convention == "tflite") & (score > -math.inf)

    def overlaps(*corners: Expr) -> Expr:
        iou = iou_of(GEOMETRIES["nnapi"], corners[:4], corners[4:])
        return exceeds(iou, setting(op.iou_threshold, FLOAT32), or_equals=op.convention == "nnapi")

    rois = temporary(TensorInfo((images, kept, 5), box_type))
    best, labels, indices = (
        temporary(TensorInfo((images, kept), dtype)) for dtype in (FLOAT32, INT32, INT32)
    )
    found = Detections(rois, best, labels, indices, count)
    as_is = trace(lambda x: x, FLOAT32)
    plan.add(
        Suppression(
            scores.viewed((images * rows, columns)),
            boxes,
            splits,
            None,
            found,
            classes=classes,
            class_limit=class_limit,
            limit=kept,
            is_soft=False,
            is_packed=False,
            load_score=trace(lambda stored: real_value(stored, scores.info), scores.dtype),
            load_coordinate=as_is,
            is_eligible=trace(is_eligible, FLOAT32),
            admits=trace(is_finite, *[FLOAT32] * 4),
            rival=trace(overlaps, *[FLOAT32] * 8),
            store_score=as_is,
            store_coordinate=trace(lambda real: real.to(box_type), FLOAT32),
            store_image=trace(lambda image: image.to(FLOAT32).to(box_type), INT32),
        )
    )
    return found


def _write_classes(
    plan: Plan[Any], peaks: Tensor, scores: Tensor, labels: Tensor, shift: int, dst: _Results
) -> None:
    """Writes ``scores`` and ``labels + shift``, or zeros where ``peaks`` are -inf."""

    def score(peak: Expr, stored: Expr) -> Expr:
        return where(peak > -math.inf, real_value(stored, scores.info), 0).to(dst.box_scores.dtype)

    def label(peak: Expr, column: Expr) -> Expr:
        return where(peak > -math.inf, column + setting(shift, INT32), 0)

    for formula, src, output in ((score, scores, dst.box_scores), (label, labels, dst.classes)):
        with _leading_rows(plan, output, src.shape) as out:
            plan.add(Map(trace(formula, FLOAT32, src.dtype), (peaks, src), out))


@contextmanager
def _leading_rows(plan: Plan[Any], dst: Tensor, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """A tensor to write, whose contents come first in each image of ``dst``. Zeros follow."""
    if math.prod(shape) == dst.info.size:
        yield dst.viewed(shape)
        return
    leading = temporary(TensorInfo(shape, dst.dtype))
    yield leading
    src, dst = (x.viewed((shape[0], math.prod(x.shape[1:]))) for x in (leading, dst))
    plan.add(Border(src, dst, (0, 0), "constant", np.zeros((), dst.dtype)))
