"""Packs what suppression selected in each class into the outputs, up to each image's limit."""

import math
from typing import NamedTuple

from opslib._core.sizes import size_min
from opslib._core.tensor_info import FLOAT32, INT32, INT64, UINT64
from opslib._lowering.ir.tasks.detection import Suppression
from opslib._lowering.ir.tensors import Tensor, Written
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    loop,
    minimum,
    where,
)
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, Record, Scratch, Units
from ..common.ranking import entry_of, keep_best, position_of


class Kept(NamedTuple):
    """The selected rows and scores, as (classes, rows), and their counts, as (images, classes)."""

    rows: Ptr
    scores: Ptr
    counts: Ptr


class _Outputs(NamedTuple):
    rois: Ptr
    scores: Ptr
    classes: Ptr
    indices: Ptr
    counts: Ptr


def plan_detections(plan: CpuPlan, task: Suppression, starts: Tensor, kept: Record) -> None:
    rows, images = task.scores.shape[0], task.dst.counts.shape[0]
    capacity = task.dst.scores.info.size
    plan.step(
        "detections",
        write_detections,
        boxes=task.boxes,
        starts=starts,
        kept=kept,
        dst=Record(_Outputs, **{name: Written(x) for name, x in task.dst._asdict().items()}),
        load_coordinate=task.load_coordinate,
        store_coordinate=task.store_coordinate,
        store_score=task.store_score,
        store_image=task.store_image,
        limit=task.limit,
        rows=rows,
        images=images,
        capacity=capacity,
        entries=Scratch(len(task.classes) * size_min(rows, task.class_limit), UINT64),
        units=Units(images, 30 * capacity),
        classes=task.classes,
        box_strides=task.box_strides,
        is_packed=task.is_packed,
    )


def box_at(boxes: Ptr, strides: tuple[int, int], row: Scalar, label: Scalar) -> Vec:
    return boxes.load(Strip.whole(row * strides[0] + label * strides[1], 4))


def write_detections(
    boxes: Ptr,
    starts: Ptr,
    kept: Kept,
    dst: _Outputs,
    load_coordinate: VectorFormula,
    store_coordinate: VectorFormula,
    store_score: VectorFormula,
    store_image: VectorFormula,
    limit: Scalar,
    rows: Scalar,
    images: Scalar,
    capacity: Scalar,
    entries: Ptr,
    units: Span,
    *,
    classes: range,
    box_strides: tuple[int, int],
    is_packed: bool,
) -> None:
    """A unit is an image. It also clears its unused rows; if packed, the last image does that."""
    groups = len(classes)

    written = Var(0 if is_packed else units.begin * limit)
    if is_packed:
        with loop(units.begin) as image:
            total = Var(0)
            with loop(groups) as group:
                total.value += kept.counts[image * groups + group].to(INT64)
            written.value += minimum(total.value, limit)

    with loop(units) as image:
        total = Var(0)
        with loop(groups) as group:
            first = group * rows + starts[image]
            with loop(first, first + kept.counts[image * groups + group].to(INT64)) as place:
                entries[total.value] = entry_of(kept.scores[place], place)
                total.value += 1
        count = keep_best(entries, total.value, limit)
        dst.counts[image] = count.to(INT32)

        with loop(count) as index:
            place, out = position_of(entries[index]), written.value + index
            row, label = kept.rows[place].to(INT64), place // rows + classes.start
            box = load_coordinate(box_at(boxes, box_strides, row, label))
            dst.rois[out * 5] = store_image(image.to(INT32))
            dst.rois.store(Strip.whole(out * 5 + 1, 4), store_coordinate(box))
            dst.scores[out] = store_score(kept.scores[place])
            dst.classes[out], dst.indices[out] = label.to(INT32), row.to(INT32)
        written.value += count

        end = (image + 1) * limit
        if is_packed:
            end = where(image.eq(images - 1), capacity, written.value)
        blank = store_score(scalar(-math.inf, FLOAT32))
        with loop(written.value, end) as out:
            dst.rois.store(Strip.whole(out * 5, 5), 0)
            dst.scores[out], dst.classes[out], dst.indices[out] = blank, 0, 0
        written.value = end
