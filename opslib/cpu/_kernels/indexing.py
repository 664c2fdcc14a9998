"""Finding the best elements of rows, and fetching by index."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from opslib._core.arrays import round_up
from opslib._core.sizes import largest, smallest, varies
from opslib._core.tensor_info import INT32, INT64, UINT64
from opslib._lowering.ir.plan import BoundsCheck
from opslib._lowering.ir.strides import LoopAxis, count
from opslib._lowering.ir.tasks.indexing import Gather, Ranking
from opslib._lowering.ir.tensors import Written
from .._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    concat,
    current_target,
    loop,
    maximum,
    minimum,
    strips,
    when,
    where,
)
from .._codegen.shuffles import deinterleave
from .._codegen.values import scalar
from .._plan import CpuPlan, MayVary, Scratch, Units, kernel_for
from .common.coordinates import offsets, open_ended, rows_of
from .common.ranking import keep_best, position_of, ranked_entry, sort_best_first
from .movement.copy import copy_run

_LOWEST_RANK = -(2**31)
# With fewer elements than this for each one that is wanted, a threshold would exclude too few.
_WORTH_FILTERING = 16
_BLOCKS_AT_ONCE = 4
# The fixed cost of a radix selection and sort, and that of folding a vector, in entries visited.
_HISTOGRAM_VISITS = 10_000
_VISITS_A_FOLD = 24

_LONG_ROW_BYTES = 2**16
_PIECES_OF_A_LONG_ROW = 32


@kernel_for(Ranking)
def plan_ranking(plan: CpuPlan, task: Ranking) -> None:
    (rows, width), wanted = task.src.shape, task.dst.shape[1]
    lanes = plan.target.lanes
    groups = round_up(wanted, lanes)
    filters = width >= _WORTH_FILTERING * groups
    plan.step(
        "ranking",
        rank_rows,
        src=task.src,
        dst=Written(task.dst),
        load=task.load,
        wanted=wanted,
        entries=Scratch(width + lanes, UINT64),
        spare=Scratch(groups, UINT64),
        rows=Units(rows, rows * (width * (6 / lanes if filters else 6) + 50 * wanted)),
        width=width,
        filters=filters,
    )


def rank_rows(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    wanted: Scalar,
    entries: Ptr,
    spare: Ptr,
    rows: Span,
    *,
    width: int,
    filters: bool,
) -> None:
    with loop(rows) as row:

        def ranks(strip: Strip) -> Vec:
            return load((src + row * width).load(strip))

        if filters:
            threshold = _threshold(ranks, width, wanted, spare.as_type(INT32))
            listed = _filter(ranks, width, wanted, threshold, entries)
        else:
            listed = scalar(width)
            for strip in strips(width):
                entries.store(strip, ranked_entry(ranks(strip), strip.positions()))

        out = dst + row * wanted
        are_few = wanted * (listed + _VISITS_A_FOLD) < _HISTOGRAM_VISITS
        with when(are_few):
            _pick_one_by_one(entries, listed, wanted, out)
        with when(~are_few):
            keep_best(entries, listed, wanted)
            sort_best_first(entries, spare, wanted)
            with loop(wanted) as index:
                out[index] = position_of(entries[index]).to(INT32)


def _threshold(ranks: Callable[[Strip], Vec], width: int, wanted: Scalar, peaks: Ptr) -> Scalar:
    """A rank that at least ``wanted`` elements reach: the least maximum of so many groups.

    The groups are interleaved, so that a trend along the row leaves none of them behind.
    """
    lanes = current_target().lanes
    groups = wanted + (lanes - 1) & -lanes
    with loop(0, groups, lanes) as column:
        peaks.store(Strip.whole(column, lanes), _LOWEST_RANK)
    with loop(scalar(width // _BLOCKS_AT_ONCE) // groups) as step:
        with loop(0, groups, lanes) as column:
            starts = ((step * _BLOCKS_AT_ONCE + n) * groups for n in range(_BLOCKS_AT_ONCE))
            peak = reduce(maximum, (ranks(Strip.whole(start + column, lanes)) for start in starts))
            strip = Strip.whole(column, lanes)
            peaks.store(strip, maximum(peak, peaks.load(strip)))
    least = Var(peaks.load(Strip.whole(0, lanes)))
    with loop(lanes, groups, lanes) as column:
        least.value = minimum(least.value, peaks.load(Strip.whole(column, lanes)))
    return least.value.fold(minimum)


def _filter(
    ranks: Callable[[Strip], Vec], width: int, wanted: Scalar, threshold: Scalar, entries: Ptr
) -> Scalar:
    """Lists the elements that reach ``threshold``, and gives their count."""
    listed, least = Var(0), Var(threshold.broadcast(current_target().lanes))
    for strip in strips(width):
        rank = ranks(strip)
        passing = strip.masked(rank >= least.value, False).lane_mask()
        with when(passing.ne(0), rarely=True):
            candidates = ranked_entry(rank, strip.positions())
            for lane in range(strip.length):
                entries[listed.value] = candidates.part(lane, 1)
                listed.value += passing >> lane & 1
            # Ties go to the earlier element, so once enough are listed a later one must be higher.
            least.value = where(listed.value < wanted, threshold, minimum(threshold, 2**31 - 2) + 1)
    return listed.value


def _pick_one_by_one(entries: Ptr, listed: Scalar, wanted: Scalar, dst: Ptr) -> None:
    """Each pass finds the next best entry. Subtracting ``floor`` wraps the taken ones around."""
    lanes, worst = current_target().lanes, 2**64 - 1
    entries.store(Strip.whole(listed, lanes), worst)
    floor = Var(scalar(0, UINT64))
    with loop(wanted) as index:
        gaps = Var(Vec.full(worst, UINT64))
        with loop(0, listed, lanes) as offset:
            gaps.value = minimum(entries.load(Strip.whole(offset, lanes)) - floor.value, gaps.value)
        best = floor.value + gaps.value.fold(minimum)
        dst[index] = position_of(best).to(INT32)
        floor.value = best + 1


@kernel_for(BoundsCheck)
def plan_bounds_check(plan: CpuPlan, task: BoundsCheck) -> None:
    plan.checks[len(plan.steps)] = task
    plan.step("bounds check", reaches_a_limit, src=task.src, limits=task.limits)


def reaches_a_limit(src: Ptr, limits: tuple[Scalar, ...]) -> Scalar:
    return reduce(Vec.__or__, (src[n] >= limit for n, limit in enumerate(limits)))


@kernel_for(Gather)
def plan_gather(plan: CpuPlan, task: Gather) -> None:
    walk, width, axes, word = list(task.walk), task.width, task.axes, task.src.dtype
    if not varies(width) and width * word.itemsize > _LONG_ROW_BYTES:
        pieces = math.gcd(width, _PIECES_OF_A_LONG_ROW)
        width //= pieces
        walk.append(LoopAxis(pieces, (width, 0)))
    *outer, inner = walk or [LoopAxis(1, (0, 0))]
    # Rows that fit a lane are fetched a vector at a time, if their indices follow each other.
    fit_lanes = width * word.itemsize in (1, 2, 4, 8) and inner.strides[1] == len(axes)
    # An index that is out of range then fetches the first row, so there must be one.
    fit_lanes &= smallest(task.src.info.size) > 0
    cycles = 2 * count(walk) + task.dst.info.nbytes / plan.machine.copy_bandwidth
    plan.step(
        "gather",
        gather_rows,
        src=task.src,
        indices=task.indices,
        dst=Written(task.dst),
        fill=task.fill[()],
        rows_a_line=inner.size,
        units=Units(count(walk), cycles),
        outer=MayVary(open_ended(outer)),
        strides=MayVary(inner.strides),
        width=MayVary(width),
        axes=MayVary(axes),
        lanes=plan.target.lanes if fit_lanes and largest(inner.size) >= plan.target.lanes else 1,
        is_small=largest(task.src.info.size) < 2**31,
    )


def gather_rows(
    src: Ptr,
    indices: Ptr,
    dst: Ptr,
    fill: Scalar,
    rows_a_line: Scalar,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    strides: tuple[int, ...],
    width: int,
    axes: tuple[LoopAxis, ...],
    lanes: int,
    is_small: bool,
) -> None:
    """A unit is a row of ``dst``. A line is the innermost axis of the walk over them."""
    with rows_of(units, rows_a_line) as (line, part):
        read, looked_up = offsets(line, outer, 2)

        def locate(row: Scalar, rows: int) -> tuple[list[Ptr], Vec]:
            at = indices.load(Strip.whole(looked_up + row * strides[1], rows * len(axes)))
            offset, found = _offset(at if is_small else at.to(INT64), axes)
            first = src + (read + row * strides[0])
            return [first + n * strides[0] + offset.part(n, 1) for n in range(rows)], found

        out, rest = dst + line * rows_a_line * width, part.begin
        if lanes > 1:
            rest = part.end - (part.end - part.begin) % lanes
            whole = np.dtype(f"u{width * src.dtype.itemsize}")
            blank = fill.broadcast(width).bits_as(whole)
            with loop(part.begin, rest, lanes) as row:
                sources, found = locate(row, lanes)
                values = concat([source.as_type(whole)[0] for source in sources])
                out.as_type(whole).store(Strip.whole(row, lanes), where(found, values, blank))
        with loop(rest, part.end) as row:
            (source,), found = locate(row, 1)
            with when(found):
                copy_run(source, out + row * width, width)
            with when(~found, rarely=True):
                for strip in strips(width):
                    (out + row * width).store(strip, fill)


def _offset(indices: Vec, axes: Sequence[LoopAxis]) -> tuple[Vec, Vec]:
    """Where sets of indices point, and whether they are in range. If not, they point at 0."""
    offset: Index = 0
    tests = []
    for index, axis in zip(deinterleave(indices, len(axes)), axes, strict=True):
        size, stride = (scalar(x).to(index.dtype) for x in (axis.size, *axis.strides))
        position = where(index < 0, index + size, index)
        tests.append((position >= 0) & (position < size))
        offset = position * stride + offset
    found = reduce(Vec.__and__, tests)
    return where(found, offset, 0), found
