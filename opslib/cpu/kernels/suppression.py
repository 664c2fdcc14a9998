"""Non-maximum suppression: each class of each image is a unit, and `detections` merges them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..._lowering.box_tasks import Suppression
from ..._lowering.plan import Written, temporary
from ..._tensor_info import FLOAT32, INT32, INT64, UINT64, TensorInfo
from .._step import CpuPlan, Scratch, Units
from ..codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    current_target,
    loop,
    loop_while,
    maximum,
    minimum,
    when,
    where,
)
from ._ranking import entry_of, position_of, sort_best_first
from .detections import plan_detections


def plan_suppression(plan: CpuPlan, task: Suppression) -> None:
    rows, images, classes = task.scores.shape[0], task.dst.counts.shape[0], len(task.classes)
    starts = temporary(TensorInfo((images + 1,), INT64))
    plan.step(
        "rows of each image",
        find_starts,
        *(task.batch_splits, Written(starts), np.int64(images), np.int64(rows)),
    )

    # A class of an image lists what it selects in its own part of a row of these.
    kept_rows, kept_scores = (temporary(TensorInfo((classes, rows), t)) for t in (INT32, FLOAT32))
    kept_counts = temporary(TensorInfo((images, classes), INT32))
    most = min(rows, task.limit)
    # Whole vectors are written at the end of a plane, so it has one to spare.
    plane = Scratch((rows if task.is_soft else most) + plan.target.lanes, FLOAT32)
    plan.step(
        "suppression",
        suppress,
        (task.scores, task.boxes, task.image_sizes, starts),
        (Written(kept_rows), Written(kept_scores), Written(kept_counts)),
        (task.load_score, task.load_coordinate, task.admits, task.rival),
        *(np.float32(task.score_threshold), np.int64(task.limit), np.int64(rows)),
        *(Scratch(rows, UINT64), Scratch(rows, UINT64), (plane,) * (4 + task.is_soft)),
        Units(images * classes, classes * rows * (10 + most / images / plan.target.lanes)),
        classes=task.classes,
        size_width=task.image_sizes.shape[1] if task.image_sizes else 0,
        is_soft=task.is_soft,
    )
    plan_detections(plan, task, starts, kept_rows, kept_scores, kept_counts)


def find_starts(batch_splits: Ptr | None, starts: Ptr, images: Scalar, rows: Scalar) -> None:
    starts[0] = 0
    with loop(images) as image:
        claimed = rows if batch_splits is None else maximum(batch_splits[image].to(INT64), 0)
        starts[image + 1] = minimum(starts[image] + claimed, rows)


def suppress(
    inputs: tuple[Ptr, Ptr, Ptr | None, Ptr],
    outputs: tuple[Ptr, Ptr, Ptr],
    formulas: tuple[VectorFormula, ...],
    score_threshold: Scalar,
    limit: Scalar,
    rows: Scalar,
    entries: Ptr,
    spare: Ptr,
    planes: tuple[Ptr, ...],
    units: Span,
    *,
    classes: range,
    size_width: int,
    is_soft: bool,
) -> None:
    scores, boxes, image_sizes, starts = inputs
    kept_rows, kept_scores, kept_counts = outputs
    load_score, load_coordinate, admits, rival = formulas
    with loop(units) as unit:
        image, group = unit // len(classes), unit % len(classes)
        size = [image_sizes[image * size_width + n] for n in range(size_width) if image_sizes]
        label, first = group + classes.start, starts[image]

        def score_of(row: Scalar) -> Scalar:
            return load_score(scores[row * classes.stop + label])

        def box_of(row: Scalar) -> list[Scalar]:
            box = load_coordinate(boxes.load(Strip.whole((row * classes.stop + label) * 4, 4)))
            return [box.part(n, 1) for n in range(4)]

        candidates = Var(0)
        with loop(first, starts[image + 1]) as row:
            score = score_of(row)
            with when(score > score_threshold):
                entries[candidates.value] = entry_of(score, row)
                candidates.value += admits(*box_of(row), *size).to(INT64)

        kept = Var(0)

        def select(row: Scalar, score: Scalar) -> None:
            place = group * rows + first + kept.value
            kept_rows[place], kept_scores[place] = row.to(INT32), score
            kept.value += 1

        if not is_soft:
            sort_best_first(entries, spare, candidates.value)
        choose = _choose_softly if is_soft else _choose
        choose(entries, candidates.value, planes, rival, score_of, box_of, select, kept, limit)
        kept_counts[unit] = kept.value.to(INT32)


def _choose(
    entries: Ptr,
    candidates: Scalar,
    planes: Sequence[Ptr],
    overlaps: VectorFormula,
    score_of: Callable[[Scalar], Scalar],
    box_of: Callable[[Scalar], list[Scalar]],
    select: Callable[[Scalar, Scalar], None],
    kept: Var,
    limit: Scalar,
) -> None:
    """Tests each candidate against the boxes selected so far, so that the limit ends all work."""
    lanes = current_target().lanes
    index = Var(0)
    with loop_while(lambda: (index.value < candidates) & (kept.value < limit)):
        row = position_of(entries[index.value])
        box = box_of(row)
        tested, hits = Var(0), Var(0)
        with loop_while(lambda: (tested.value < kept.value) & hits.value.eq(0)):
            selected = (plane.load(Strip.whole(tested.value, lanes)) for plane in planes)
            hits.value = overlaps(*selected, *box).lane_mask()
            tested.value += lanes
        with when(hits.value.eq(0)):
            # Copies of the newest box fill the last vector, which therefore needs no mask.
            for plane, coordinate in zip(planes, box, strict=True):
                plane.store(Strip.whole(kept.value, lanes), coordinate)
            select(row, score_of(row))
        index.value += 1


def _choose_softly(
    entries: Ptr,
    candidates: Scalar,
    planes: Sequence[Ptr],
    decayed: VectorFormula,
    score_of: Callable[[Scalar], Scalar],
    box_of: Callable[[Scalar], list[Scalar]],
    select: Callable[[Scalar, Scalar], None],
    kept: Var,
    limit: Scalar,
) -> None:
    """Each selection rescores all candidates. Those that are gone stay in place, at -inf."""
    lanes = current_target().lanes
    *corners, scores = planes
    with loop(candidates) as index:
        row = position_of(entries[index])
        for plane, value in zip(planes, (*box_of(row), score_of(row)), strict=True):
            plane[index] = value
    for plane in planes:
        plane.store(Strip.whole(candidates, lanes), -math.inf if plane is scores else 0)

    best = Var(_best_of(scores.load, candidates))
    with loop_while(lambda: (best.value >= 0) & (kept.value < limit)):
        selected = [plane[best.value] for plane in corners]
        select(position_of(entries[best.value]), scores[best.value])
        scores[best.value] = -math.inf

        def rescored(strip: Strip) -> Vec:
            result = decayed(*selected, *(plane.load(strip) for plane in planes))
            scores.store(strip, result)
            return result

        best.value = _best_of(rescored, candidates)


def _best_of(scores_at: Callable[[Strip], Vec], count: Scalar) -> Scalar:
    """The first position of the highest score, or -1 if all are -inf."""
    lanes = current_target().lanes
    peaks, places = Var(Vec.full(-math.inf)), Var(Vec.full(-1, INT32))
    with loop(0, count, lanes) as offset:
        strip = Strip.whole(offset, lanes)
        scores = scores_at(strip)
        places.value = where(scores > peaks.value, strip.positions(), places.value)
        peaks.value = maximum(scores, peaks.value)
    is_best = peaks.value.eq(peaks.value.fold(maximum))
    return where(is_best, places.value, 2**31 - 1).fold(minimum).to(INT64)
