"""Reductions over any set of axes, in one pass over the input."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..._arrays import CACHE_LINE, ceil_div, round_up
from ..._lowering.folds import identity
from ..._lowering.formula import trace
from ..._lowering.plan import Written, temporary
from ..._lowering.strides import Dim, collapse, count, dense_strides
from ..._lowering.tasks import Reduction
from ..._tensor_info import FLOAT64, INT16, INT32, TensorInfo
from .._step import CpuPlan, Scratch, Units
from ..codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    cases,
    current_target,
    loop,
    maximum,
    minimum,
    multiply_add,
    strips,
    when,
)
from ..codegen.values import scalar
from ._folds import COMBINE, Leader, combine_all, fold_each
from ._indexing import coordinates, offsets, open_ended, rows_of

# A reduction with fewer units than this is cut into parts, whose results are reduced in turn.
# The cut depends on the shape alone, so that the result does not depend on the thread count.
_ENOUGH_UNITS = 16
_ELEMENTS_PER_PART = 2**15

_BAND_BYTES = 8192
_ROWS_AT_ONCE = 8
_OUTPUTS_AT_ONCE = 2
_STRIPS_WORTH_ALIGNING = 8


def plan_reduction(plan: CpuPlan, task: Reduction) -> None:
    shape = task.src.shape
    dims = collapse(shape, dense_strides(shape), task.dst_strides) or [Dim(1, (1, 1))]
    across = dims[-1].strides[1] != 0
    width = dims.pop().size
    kept = [Dim(size, (read,)) for size, (read, write) in dims if write]
    folded = [Dim(size, (read,)) for size, (read, write) in dims if not write]

    total = task.load.dtype
    register = plan.target.vector_bytes // total.itemsize
    # While a tensor fits the cache, narrow bands give the threads units at no cost.
    fits = task.src.info.nbytes <= plan.target.l2_bytes
    band = min(width, _BAND_BYTES // (4 if fits else 1) // total.itemsize) if across else 1
    units = count(kept) * (ceil_div(width, band) if across else 1)
    parts = 1
    if units < _ENOUGH_UNITS:
        parts = max(1, min(task.src.info.size // _ELEMENTS_PER_PART, 4 * _ENOUGH_UNITS) // units)
    dst, finish = task.dst, task.finish
    if parts > 1:
        dst = temporary(TensorInfo((parts, task.dst.info.size), total))
        finish = trace(lambda partial: partial, total)

    # Narrow elements make cheap keys, which a contest only beats along a long row.
    holds_contest = task.src.dtype.itemsize == 4 or (not across and width >= 64)
    beats, worst = task.contest if task.contest and holds_contest else (None, 0)
    arguments = task.src, Written(dst), task.load, finish, beats, total.type(1)
    cycles = task.src.info.size / min(register, width) * 1.5 + 10 * units
    constants = {
        "kept": open_ended(kept) if parts == 1 else tuple(kept),
        "folded": tuple(folded),
        "width": width,
        "parts": parts,
        "fold": task.fold,
        "worst": worst,
    }
    if across:
        lanes = min(2 * register, 1 << (width - 1).bit_length())
        lines, bands = count(kept) * parts, ceil_div(width, band)
        if lines < _ENOUGH_UNITS and lines % plan.threads:
            bands = round_up(bands, plan.threads)
        band = min(width, round_up(ceil_div(width, bands), 2 * lanes))
        plan.step(
            f"{task.fold} across rows",
            reduce_columns,
            *(*arguments, Scratch(band + 2 * lanes, total)),
            Units(lines * ceil_div(width, band), cycles),
            band=band,
            in_cache=fits,
            lanes=lanes,
            **constants,
        )
    else:
        together = _OUTPUTS_AT_ONCE if parts == 1 and units >= 4 * _ENOUGH_UNITS else 1
        registers = 8 if width >= 32 * register else 2 if width >= 4 * register else 1
        lanes = min(min(registers, 8 // together) * register, 1 << (width - 1).bit_length())
        plan.step(
            f"{task.fold} along rows",
            reduce_rows,
            *(*arguments, np.int64(units * parts - 1)),
            Units(ceil_div(units * parts, together), cycles),
            lanes=lanes,
            together=together,
            # Several streams from beyond L2 come in faster if they are not brought all the way.
            fetch_level=1 if fits or together == 1 else 2,
            **constants,
        )

    if parts > 1:
        plan_reduction(plan, task.of_partial_results(dst))


def _share(total: int, part: Index, parts: int) -> tuple[Index, Index]:
    return (0, total) if parts == 1 else (total * part // parts, total * (part + 1) // parts)


def _part_and_rest(unit: Scalar, parts: int, kept: Sequence[Dim]) -> tuple[Index, Scalar]:
    return (0, unit) if parts == 1 else (unit // count(kept), unit % count(kept))


def _combining(fold: str, one: Scalar) -> Callable[[Vec, Vec], Vec]:
    if fold == "sum" and one.dtype == FLOAT64 and current_target().has_fma:
        # On AMD, widening keeps the adders busy. LLVM cannot see that this multiplies by one.
        return lambda term, total: multiply_add(term, one, total)
    return COMBINE[fold]


def reduce_rows(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    beats: VectorFormula | None,
    one: Scalar,
    last: Scalar,
    units: Span,
    *,
    kept: tuple[Dim, ...],
    folded: tuple[Dim, ...],
    width: int,
    parts: int,
    fold: str,
    worst: float,
    lanes: int,
    together: int,
    fetch_level: int,
) -> None:
    """The innermost axis is reduced. A unit is ``together`` outputs, or one part of an output."""
    combine, nothing = _combining(fold, one), identity(fold, load.dtype)
    whole_strips, remainder = divmod(width, lanes)
    strips_per_row = ceil_div(width, lanes)
    with loop(units) as unit:
        part, first = _part_and_rest(unit, parts, kept)
        outputs = [minimum(first * together + n, last) for n in range(together)]
        starts = [src + offsets(output, kept, 1)[0] for output in outputs]
        totals = [Var(Vec.full(nothing, load.dtype, lanes)) for _ in outputs]

        leaders = [Leader(beats, Vec.full(worst, src.dtype, lanes), 0) for _ in outputs if beats]

        def add(row: Scalar, strip: Strip) -> None:
            for n, (start, total) in enumerate(zip(starts, totals, strict=True)):
                x = start + offsets(row, folded, 1)[0]
                ahead = x + strip.offset + (together - 1) * width
                ahead.prefetch_stream(strip.length, level=fetch_level)
                if leaders:
                    leaders[n].challenge(x.load(strip, worst), row * width + strip.offset)
                    continue
                values = load(x.load(strip), strip.positions() + (row * width).to(INT32))
                total.value = combine(strip.masked(values, nothing), total.value)

        if parts == 1:
            with loop(count(folded)) as row:
                for strip in strips(width, lanes):
                    add(row, strip)
        else:
            begin, end = _share(count(folded) * strips_per_row, part, parts)
            with rows_of(Span(scalar(begin), scalar(end)), strips_per_row) as (row, span):
                with loop(span.begin, minimum(span.end, whole_strips)) as index:
                    add(row, Strip.whole(index * lanes, lanes))
                if remainder:
                    with when(span.end > whole_strips):
                        add(row, Strip(width - remainder, remainder, lanes))
        for leader, total in zip(leaders, totals, strict=False):
            positions = Strip.whole(0, lanes).positions() + leader.position.value
            total.value = load(leader.element.value, positions)
        results = finish(fold_each([total.value for total in totals], fold))
        for n, place in enumerate(outputs if parts == 1 else [unit]):
            dst[place] = results.part(n, 1)


def reduce_columns(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    beats: VectorFormula | None,
    one: Scalar,
    totals: Ptr,
    units: Span,
    *,
    kept: tuple[Dim, ...],
    folded: tuple[Dim, ...],
    width: int,
    parts: int,
    fold: str,
    worst: float,
    band: int,
    lanes: int,
    in_cache: bool,
) -> None:
    """The innermost axis is kept. A unit is a band of columns, whose totals stay in L1."""
    combine = _combining(fold, one)
    only_widens = [instruction.primitive for instruction in load.code] == ["input", "convert"]
    # A few rows of bytes add up in 16 bits, where a register holds twice as many.
    adds_bytes = fold == "sum" and src.dtype.itemsize == 1 and only_widens

    def places(x: Ptr, columns: int) -> Iterator[tuple[Strip, Strip]]:
        """Strips of a band, each with its place among the totals."""
        if lanes * x.dtype.itemsize < 2 * CACHE_LINE or columns < _STRIPS_WORTH_ALIGNING * lanes:
            yield from (
                (strip, Strip.whole(strip.offset, lanes)) for strip in strips(columns, lanes)
            )
            return
        # Otherwise each load would span two lines. The strips at the ends overlap their neighbours.
        excess = (x.address % CACHE_LINE) // x.dtype.itemsize
        with loop(0, columns + excess, lanes) as place:
            column = minimum(maximum(place - excess, 0), columns - lanes)
            yield Strip.whole(column, lanes), Strip.whole(place, lanes)

    def add_rows(x: Ptr, columns: int, numbers: list[Scalar]) -> None:
        rows = [(x + offsets(n, folded, 1)[0], n.to(INT32)) for n in numbers]
        for strip, place in places(x, columns):
            entrants = [(row.load(strip), position) for row, position in rows]
            if beats:
                leader = Leader(beats, *entrants[0])
                for entrant in entrants[1:]:
                    leader.challenge(*entrant)
                entrants = [(leader.element.value, leader.position.value)]
            terms = [cell.to(INT16) if adds_bytes else load(cell, at) for cell, at in entrants]
            values = combine_all(combine, terms).to(load.dtype)
            totals.store(place, combine(values, totals.load(place)))

    with loop(units) as unit:
        line, index = coordinates(unit, (0, ceil_div(width, band)))
        part, output = _part_and_rest(line, parts, kept)
        x, y = src + offsets(output, kept, 1)[0] + index * band, dst + (line * width + index * band)
        begin, end = _share(count(folded), part, parts)
        groups = (end - begin) // _ROWS_AT_ONCE
        for columns in cases(minimum(width - index * band, band), (band, width % band or band)):
            with loop(0, columns + lanes, lanes) as offset:
                totals.store(Strip.whole(offset, lanes), identity(fold, load.dtype))
            with loop(groups) as group:
                # Rows that are far apart are each a stream that the hardware can fetch ahead of.
                row, gap = (group * _ROWS_AT_ONCE, 1) if in_cache else (group, groups)
                add_rows(x, columns, [begin + row + n * gap for n in range(_ROWS_AT_ONCE)])
            if parts > 1:
                with loop(begin + _ROWS_AT_ONCE * groups, end) as row:
                    add_rows(x, columns, [row])
            elif rest := count(folded) % _ROWS_AT_ONCE:
                add_rows(x, columns, [scalar(end - rest + n) for n in range(rest)])
            for strip, place in places(x, columns):
                y.store(strip, finish(totals.load(place)))
