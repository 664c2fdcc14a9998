"""Non-maximum suppression: each class of each image is a unit, and `detections` merges them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opslib._core.sizes import largest, size_min
from opslib._core.tensor_info import FLOAT32, INT32, INT64, UINT64, TensorInfo
from opslib._lowering.ir.tasks.detection import Suppression
from opslib._lowering.ir.tensors import Written, temporary
from opslib.cpu._codegen import (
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
from opslib.cpu._plan import CpuPlan, Record, Scratch, Units, kernel_for
from ..common.ranking import entry_of, position_of, sort_best_first
from .detections import Kept, box_at, plan_detections


class _Search(NamedTuple):
    """The candidates of one class of one image, and the means to choose among them."""

    entries: Ptr
    candidates: Scalar
    # Scratch for each coordinate of the boxes, and for their scores if those decay.
    planes: Sequence[Ptr]
    rival: VectorFormula
    score_of: Callable[[Scalar], Scalar]
    box_of: Callable[[Scalar], list[Scalar]]
    kept_rows: Ptr
    kept_scores: Ptr
    kept: Var
    limit: Scalar

    def has_room(self) -> Scalar:
        return self.kept.value < self.limit

    def row_of(self, candidate: Scalar) -> Scalar:
        return position_of(self.entries[candidate])

    def select(self, row: Scalar, score: Scalar) -> None:
        self.kept_rows[self.kept.value], self.kept_scores[self.kept.value] = row.to(INT32), score
        self.kept.value += 1


@kernel_for(Suppression)
def plan_suppression(plan: CpuPlan, task: Suppression) -> None:
    rows, images, classes = task.scores.shape[0], task.dst.counts.shape[0], len(task.classes)
    starts = temporary(TensorInfo((images + 1,), INT64))
    plan.step(
        "rows of each image",
        find_starts,
        batch_splits=task.batch_splits,
        starts=Written(starts),
        images=images,
        rows=rows,
    )

    # Each class has a row of these, in which each image's selections begin at its start.
    kept = {
        "rows": temporary(TensorInfo((classes, rows), INT32)),
        "scores": temporary(TensorInfo((classes, rows), FLOAT32)),
        "counts": temporary(TensorInfo((images, classes), INT32)),
    }
    most = size_min(rows, task.class_limit)
    # Whole vectors are written at the end of a plane, so it has one to spare.
    plane = Scratch((rows if task.is_soft else most) + plan.target.lanes, FLOAT32)
    plan.step(
        "suppression",
        suppress,
        scores=task.scores,
        boxes=task.boxes,
        image_sizes=task.image_sizes,
        starts=starts,
        kept=Record(Kept, **{name: Written(x) for name, x in kept.items()}),
        load_score=task.load_score,
        load_coordinate=task.load_coordinate,
        is_eligible=task.is_eligible,
        admits=task.admits,
        rival=task.rival,
        limit=task.class_limit,
        rows=rows,
        entries=Scratch(rows, UINT64),
        spare=Scratch(rows, UINT64),
        planes=(plane,) * (4 + task.is_soft),
        units=Units(
            images * classes,
            classes * rows * (10 + largest(most) / largest(images) / plan.target.lanes),
        ),
        classes=task.classes,
        box_strides=task.box_strides,
        size_width=task.image_sizes.shape[1] if task.image_sizes else 0,
        is_soft=task.is_soft,
    )
    plan_detections(plan, task, starts, Record(Kept, **kept))


def find_starts(batch_splits: Ptr | None, starts: Ptr, images: Scalar, rows: Scalar) -> None:
    starts[0] = 0
    with loop(images) as image:
        claimed = rows if batch_splits is None else maximum(batch_splits[image].to(INT64), 0)
        starts[image + 1] = minimum(starts[image] + claimed, rows)


def suppress(
    scores: Ptr,
    boxes: Ptr,
    image_sizes: Ptr | None,
    starts: Ptr,
    kept: Kept,
    load_score: VectorFormula,
    load_coordinate: VectorFormula,
    is_eligible: VectorFormula,
    admits: VectorFormula,
    rival: VectorFormula,
    limit: Scalar,
    rows: Scalar,
    entries: Ptr,
    spare: Ptr,
    planes: tuple[Ptr, ...],
    units: Span,
    *,
    classes: range,
    box_strides: tuple[int, int],
    size_width: int,
    is_soft: bool,
) -> None:
    with loop(units) as unit:
        image, group = unit // len(classes), unit % len(classes)
        size = [image_sizes[image * size_width + n] for n in range(size_width) if image_sizes]
        label, first = group + classes.start, starts[image]

        def score_of(row: Scalar) -> Scalar:
            return load_score(scores[row * classes.stop + label])

        def box_of(row: Scalar) -> list[Scalar]:
            box = load_coordinate(box_at(boxes, box_strides, row, label))
            return [box.part(n, 1) for n in range(4)]

        candidates = Var(0)
        with loop(first, starts[image + 1]) as row:
            score = score_of(row)
            with when(is_eligible(score)):
                entries[candidates.value] = entry_of(score, row)
                candidates.value += admits(*box_of(row), *size).to(INT64)

        lists = kept.rows + (group * rows + first), kept.scores + (group * rows + first)
        search = _Search(
            entries, candidates.value, planes, rival, score_of, box_of, *lists, Var(0), limit
        )
        if is_soft:
            _choose_softly(search)
        else:
            sort_best_first(entries, spare, candidates.value)
            _choose(search)
        kept.counts[unit] = search.kept.value.to(INT32)


def _choose(search: _Search) -> None:
    """Tests each candidate against the boxes selected so far, so that the limit ends all work."""
    lanes, planes, kept = current_target().lanes, search.planes, search.kept
    index = Var(0)
    with loop_while(lambda: (index.value < search.candidates) & search.has_room()):
        row = search.row_of(index.value)
        box = search.box_of(row)
        tested, hits = Var(0), Var(0)
        with loop_while(lambda: (tested.value < kept.value) & hits.value.eq(0)):
            selected = (plane.load(Strip.whole(tested.value, lanes)) for plane in planes)
            hits.value = search.rival(*selected, *box).lane_mask()
            tested.value += lanes
        with when(hits.value.eq(0)):
            # Copies of the newest box fill the last vector, which therefore needs no mask.
            for plane, coordinate in zip(planes, box, strict=True):
                plane.store(Strip.whole(kept.value, lanes), coordinate)
            search.select(row, search.score_of(row))
        index.value += 1


def _choose_softly(search: _Search) -> None:
    """Each selection rescores all candidates. Those that are gone stay in place, at -inf."""
    lanes, planes, candidates = current_target().lanes, search.planes, search.candidates
    *corners, scores = planes
    with loop(candidates) as index:
        row = search.row_of(index)
        for plane, value in zip(planes, (*search.box_of(row), search.score_of(row)), strict=True):
            plane[index] = value
    for plane in planes:
        plane.store(Strip.whole(candidates, lanes), -math.inf if plane is scores else 0)

    best = Var(_best_of(scores.load, candidates))
    with loop_while(lambda: (best.value >= 0) & search.has_room()):
        selected = [plane[best.value] for plane in corners]
        search.select(search.row_of(best.value), scores[best.value])
        scores[best.value] = -math.inf

        def rescored(strip: Strip) -> Vec:
            result = search.rival(*selected, *(plane.load(strip) for plane in planes))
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
