"""Reductions that keep the innermost axis."""

from collections.abc import Iterator

from ...._arrays import CACHE_LINE, ceil_div, round_up
from ...._lowering.folds import identity
from ...._lowering.plan import Tensor, Written
from ...._lowering.strides import count
from ...._lowering.tasks import Reduction
from ...._tensor_info import INT16, INT32
from ..._step import CpuPlan, Scratch, Units
from ...codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Vec,
    VectorFormula,
    cases,
    loop,
    maximum,
    minimum,
    strips,
)
from ...codegen.values import scalar
from .._folds import Leader, combine_all
from .._indexing import coordinates, offsets
from .folding import ENOUGH_UNITS, Folding, cycles_of, sums_plain_bytes

_BAND_BYTES, _SHARE_BYTES = 8192, 2048
_ROWS_AT_ONCE = 8
_STRIPS_WORTH_ALIGNING = 8


def plan_columns(plan: CpuPlan, task: Reduction, folding: Folding) -> Tensor:
    """Gives ``task.dst``, or else the results of parts, which are still to be reduced."""
    total, width, planes = task.load.dtype, folding.width, count(folding.kept)
    register = plan.target.vector_bytes // total.itemsize
    bands = ceil_div(width * total.itemsize, _BAND_BYTES)
    cycles = cycles_of(task, min(register, width), planes * bands)
    # A cached tensor that is wide enough for threads to share its columns needs no parts.
    fits = task.src.info.nbytes <= plan.machine.l2_bytes
    most_bands = ceil_div(width * total.itemsize, _SHARE_BYTES) if fits else bands
    folding, task = folding.cut(task, planes * most_bands)
    lines, lanes = planes * folding.parts, min(2 * register, 1 << (width - 1).bit_length())
    if lines < ENOUGH_UNITS and lines % plan.threads:
        bands = round_up(bands, plan.threads)
    band = min(width, round_up(ceil_div(width, bands), 2 * lanes))
    plan.step(
        f"{task.fold} across rows",
        reduce_columns,
        *(task.src, Written(task.dst), task.load, task.finish),
        task.contest.beats if task.contest and task.src.dtype.itemsize == 4 else None,
        *(total.type(1), Scratch(band + 2 * lanes, total)),
        Units(lines * ceil_div(width, band), cycles),
        folding=folding,
        band=band,
        lanes=lanes,
        adds_bytes=sums_plain_bytes(task),
    )
    return task.dst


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
    folding: Folding,
    band: int,
    lanes: int,
    adds_bytes: bool,
) -> None:
    """A unit is a band of columns, whose totals stay in L1."""
    kept, folded, width, fold, _, parts = folding
    combine, combine_pair = folding.combining(one), folding.combining_pairs(load.dtype)
    nothing = Vec.full(identity(fold, load.dtype), load.dtype, lanes)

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

    def rows_at(x: Ptr, numbers: list[Scalar]) -> list[tuple[Ptr, Scalar]]:
        return [(x + offsets(n, folded, 1)[0], n.to(INT32)) for n in numbers]

    def fold_rows(rows: list[tuple[Ptr, Scalar]], strip: Strip, total: Vec) -> Vec:
        entrants = [(row.load(strip), position) for row, position in rows]
        if beats:
            leader = Leader(beats, *entrants[0])
            for entrant in entrants[1:]:
                leader.challenge(*entrant)
            entrants = [(leader.element.value, leader.position.value)]
        # A few rows of bytes add up in 16 bits, where a register holds twice as many.
        terms = [cell.to(INT16) if adds_bytes else load(cell, at) for cell, at in entrants]
        while combine_pair and len(terms) > 1:
            total = combine_pair(terms.pop(), terms.pop(), total)
        return combine(combine_all(combine, terms).to(load.dtype), total) if terms else total

    def add_rows(x: Ptr, columns: int, numbers: list[Scalar]) -> None:
        rows = rows_at(x, numbers)
        for strip, place in places(x, columns):
            totals.store(place, fold_rows(rows, strip, totals.load(place)))

    # The last rows of a whole fold go straight to the output, and a few rows need no totals.
    last_rows = 0 if parts > 1 else (count(folded) - 1) % _ROWS_AT_ONCE + 1
    has_totals = last_rows < count(folded)
    with loop(units) as unit:
        line, index = coordinates(unit, (0, ceil_div(width, band)))
        part, output = folding.part_and_rest(line)
        x, y = src + offsets(output, kept, 1)[0] + index * band, dst + (line * width + index * band)
        begin, end = folding.share(count(folded) - last_rows, part, grain=_ROWS_AT_ONCE)
        groups = (end - begin) // _ROWS_AT_ONCE
        for columns in cases(minimum(width - index * band, band), (band, width % band or band)):
            if has_totals:
                with loop(0, columns + lanes, lanes) as offset:
                    totals.store(Strip.whole(offset, lanes), nothing)
                with loop(groups) as group:
                    # Rows that are far apart are each a stream that the hardware fetches ahead of.
                    add_rows(x, columns, [begin + group + n * groups for n in range(_ROWS_AT_ONCE)])
            if parts > 1:
                with loop(begin + _ROWS_AT_ONCE * groups, end) as row:
                    add_rows(x, columns, [row])
            rows = rows_at(x, [scalar(end + n) for n in range(last_rows)])
            for strip, place in places(x, columns):
                # The identity always takes part, since a sum of negative zeros is +0.
                total = totals.load(place) if has_totals else nothing
                y.store(strip, finish(fold_rows(rows, strip, total) if rows else total))
