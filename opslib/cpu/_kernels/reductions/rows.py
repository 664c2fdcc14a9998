"""Reductions that fold the innermost axis. Short rows are reduced several at once."""

from collections.abc import Callable

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest, smallest, varies
from opslib._core.tensor_info import INT32
from opslib._lowering.ir.formulas.folds import identity
from opslib._lowering.ir.strides import count
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, Written
from opslib.cpu._codegen import (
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
    when,
)
from opslib.cpu._codegen.dot import add_codes
from opslib.cpu._codegen.memory import STREAM_DISTANCE, tapering_strips
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, MayVary, Units
from ..common.coordinates import lanes_for, offsets, rows_of
from ..common.folds import RunningBest, fold_each
from .folding import Folding, cycles_of, only_widens, sums_plain_bytes

_MANY_OUTPUTS = 64
# Argmax of narrow elements folds keys of value and position. Comparing wins from this length on.
_LONG_ARG_ROW = 64


def plan_rows(plan: CpuPlan, task: Reduction, folding: Folding) -> Tensor:
    """Gives ``task.dst``, or else the results of parts, which are still to be reduced."""
    units, width, vector_bytes = (
        count(folding.kept),
        largest(folding.width),
        plan.target.vector_bytes,
    )
    folding, task = folding.cut(task, units)
    adds_bytes = sums_plain_bytes(task) and 2 * width >= vector_bytes
    register = vector_bytes // (1 if adds_bytes else task.load.dtype.itemsize)
    together = 1
    if folding.parts == 1 and largest(units) >= _MANY_OUTPUTS:
        # Rows share the folding of their lanes, which is most of the work of a short one.
        together = 8 if width <= 8 * register else 4 if width <= 32 * register else 2
    registers = 8 if width >= 32 * register else 2 if width >= 4 * register else 1
    lanes = lanes_for(width, min(registers, 8 // together) * register)
    compares_elements = task.src.dtype.itemsize == 4 or width >= _LONG_ARG_ROW
    fits = largest(task.src.info.nbytes) <= plan.machine.l2_bytes
    # Several streams from beyond L2 arrive faster if they are prefetched into L2, not L1.
    level = 1 if fits or together == 1 else 2
    # Within a fast L3, prefetching only slows down the cores with 512-bit vectors.
    prefetches = plan.machine.prefetches_input(task.src.info.nbytes)
    prefetches |= not (plan.machine.has_fast_l3 and plan.target.has_masks)
    outputs = units * folding.parts
    # Two long rows are taken from the tensor's two halves, so that each stream stays contiguous.
    in_halves = together == 2 and not folding.folded and not varies(units)
    plan.step(
        f"{task.fold} along rows",
        reduce_rows,
        src=task.src,
        dst=Written(task.dst),
        load=task.load,
        finish=task.finish,
        beats=task.arg_compare.beats if task.arg_compare and compares_elements else None,
        one=task.load.dtype.type(1),
        outputs=outputs,
        units=Units(ceil_div(outputs, together), cycles_of(task, min(register, width), units)),
        folding=MayVary(folding),
        ahead=MayVary(_fetch_distance(folding, together, in_halves, task.src.dtype.itemsize)),
        may_be_few=smallest(outputs) < together,
        lanes=max(lanes, register) if adds_bytes else lanes,
        together=together,
        in_halves=in_halves,
        adds_bytes=adds_bytes,
        fetch_level=level if prefetches else None,
    )
    return task.dst


def reduce_rows(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    beats: VectorFormula | None,
    one: Scalar,
    outputs: Scalar,
    units: Span,
    *,
    folding: Folding,
    ahead: int,
    may_be_few: bool,
    lanes: int,
    together: int,
    in_halves: bool,
    adds_bytes: bool,
    fetch_level: int | None,
) -> None:
    """A unit is ``together`` outputs, or one part of an output.

    If ``together`` does not divide the outputs, two units give some of the same ones.
    """
    kept, folded, width, fold, worst, parts, _ = folding
    combine, nothing = folding.combining(one), identity(fold, load.dtype)
    whole_strips, remainder = width // lanes, width % lanes
    strips_per_row = maximum(ceil_div(width, lanes), 1)
    register = current_target().lanes
    sums = lanes // 4 if adds_bytes else lanes

    with loop(units) as unit:
        part, first = folding.part_and_rest(unit)
        if together > 1 and not in_halves:
            first = maximum(minimum(first * together, outputs - together), 0)
        gap = outputs // 2 if in_halves else 1
        numbers = [first + n * gap for n in range(together)]
        numbers = [minimum(n, outputs - 1) for n in numbers] if may_be_few else numbers
        starts = [src + offsets(n, kept, 1)[0] for n in numbers]
        totals = [Var(Vec.full(nothing, load.dtype, sums)) for _ in starts]
        bests = [RunningBest(beats, Vec.full(worst, src.dtype, lanes), 0) for _ in starts if beats]

        def add(row: Scalar, strip: Strip) -> None:
            for n, (start, total) in enumerate(zip(starts, totals, strict=True)):
                x = start + offsets(row, folded, 1)[0]
                if fetch_level:
                    here = x + strip.offset
                    here.prefetch_stream(strip.most, distance=ahead, level=fetch_level)
                if bests:
                    bests[n].update(x.load(strip, worst), row * width + strip.offset)
                elif adds_bytes:
                    total.value = _add_bytes(total.value, x.load(strip))
                else:
                    values = load(x.load(strip), strip.positions() + (row * width).to(INT32))
                    # Lanes beyond the strip are loaded as zeros, which a plain sum can take.
                    is_neutral = fold == "sum" and only_widens(load.code)
                    values = values if is_neutral else strip.masked(values, nothing)
                    total.value = _combined(combine, values, total.value)

        if parts == 1:
            with loop(count(folded)) as row:
                for strip in tapering_strips(
                    width, lanes, lanes if bests or adds_bytes else register
                ):
                    add(row, strip)
        else:
            begin, end = folding.share(count(folded) * strips_per_row, part)
            with rows_of(Span(scalar(begin), scalar(end)), strips_per_row) as (row, span):
                with loop(span.begin, minimum(span.end, whole_strips)) as index:
                    add(row, Strip.nth(index, lanes))
                if remainder != 0:
                    with when(span.end > whole_strips):
                        add(row, Strip(width - remainder, remainder, lanes))
        for best, total in zip(bests, totals, strict=False):
            positions = Strip.whole(0, lanes).positions() + best.position.value
            total.value = load(best.element.value, positions)
        results = finish(fold_each([total.value for total in totals], fold))
        if in_halves:
            dst[first], dst[first + gap] = results.part(0, 1), results.part(1, 1)
        else:
            length = minimum(outputs, together) if may_be_few else together
            dst.store(Strip(first if parts == 1 else unit, length, together), results)


def _combined(combine: Callable[[Vec, Vec], Vec], terms: Vec, total: Vec) -> Vec:
    """Folds the terms into as many of the total's lanes."""
    first, *rest = total.parts(terms.lanes)
    return concat([combine(terms, first), *rest])


def _fetch_distance(folding: Folding, together: int, in_halves: bool, itemsize: int) -> int:
    """How many bytes ahead to prefetch. What follows a short row may not be what is read next."""
    row_bytes = largest(folding.width) * itemsize
    if in_halves:
        return STREAM_DISTANCE // 2
    if row_bytes >= 4 * STREAM_DISTANCE:
        return STREAM_DISTANCE
    if not folding.folded:
        return STREAM_DISTANCE + (together - 1) * row_bytes
    rows = ceil_div(STREAM_DISTANCE // together, row_bytes)
    return rows * folding.folded[-1].strides[0] * itemsize


def _add_bytes(total: Vec, codes: Vec) -> Vec:
    lanes = current_target().lanes
    starts = range(0, total.lanes, lanes)
    return concat([add_codes(total.part(n, lanes), codes.part(4 * n, 4 * lanes)) for n in starts])
