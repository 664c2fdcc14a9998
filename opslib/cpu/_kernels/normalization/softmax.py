"""Softmax and log-softmax. ``dst`` may be ``src``: loads precede their stores."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import FLOAT32, FLOAT64, INT32, DType
from opslib._lowering.ir.tasks.normalization import Softmax
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    cases,
    concat,
    current_target,
    loop,
    maximum,
    minimum,
    strips,
    when,
    where,
)
from opslib.cpu._codegen.elementary import exp_nonpositive, log1p
from opslib.cpu._codegen.memory import tapering_strips
from opslib.cpu._codegen.shuffles import deinterleave, interleave, transpose
from opslib.cpu._plan import CpuPlan, MayVary, Units, kernel_for
from ..common.coordinates import coordinates, lanes_for, part_sizes
from ..common.folds import combine_all

# A float32 sum of more terms than this would drift.
_MAX_FLOAT32_TERMS = 256
# Transposing longer rows gains little, and is slow to compile.
_MAX_SHORT_ROW = 10
_MIN_GROUPS_OF_SHORT_ROWS = 2
_NARROW_VECTORS = 3
_OUTPUTS_AHEAD = 512


@kernel_for(Softmax)
def plan_softmax(plan: CpuPlan, task: Softmax) -> None:
    outer, length, inner = task.src.shape
    register = plan.target.lanes
    cycles = task.src.info.size / register * 12
    beta = None if task.beta == 1 else np.float32(task.beta)
    arguments = {"src": task.src, "dst": Written(task.dst), "beta": beta, "finish": task.finish}
    is_dense = task.src.strides is None and task.dst.strides is None
    is_short = inner == 1 and not varies(length) and length <= _MAX_SHORT_ROW
    if is_short and largest(outer) >= _MIN_GROUPS_OF_SHORT_ROWS * register:
        if not is_dense:
            # This kernel adds in the same order, so a view gets the bytes that a copy would.
            _plan_narrow_rows(plan, task, length, cycles, arguments)
            return
        plan.step(
            "softmax, short rows",
            softmax_short_rows,
            whole_groups=outer // register,
            units=Units(ceil_div(outer, register), cycles),
            **arguments,
            width=length,
            rows_left=MayVary(outer % register),
            log=task.log,
        )
        return
    if inner == 1:
        limit = _NARROW_VECTORS * register if varies(length) and largest(outer) >= register else 0
        with plan.choosing():
            for is_narrow, width in (
                plan.narrow_and_wide(length, limit) if limit else [(False, length)]
            ):
                (_plan_narrow_rows if is_narrow else _plan_rows)(
                    plan, task, width, cycles, arguments
                )
        return
    lanes = lanes_for(inner, 2 * register)
    plan.step(
        "softmax across rows",
        softmax_columns,
        units=Units(outer * ceil_div(inner, lanes), cycles),
        **arguments,
        height=MayVary(length),
        width=MayVary(inner),
        total=_sum_type(length),
        lanes=lanes,
        log=task.log,
    )


def _plan_rows(
    plan: CpuPlan, task: Softmax, width: int, cycles: float, arguments: dict[str, Any]
) -> None:
    rows, register = task.src.shape[0], plan.target.lanes
    lanes = lanes_for(width, register * (4 if largest(width) >= 16 * register else 1))
    plan.step(
        "softmax",
        softmax_rows,
        rows=Units(rows, cycles + 20 * rows),
        **arguments,
        width=MayVary(width),
        pitches=MayVary((task.src.steps[0], task.dst.steps[0])),
        lanes=lanes,
        total=_sum_type(width // lanes),
        log=task.log,
        prefetches_output=plan.machine.prefetches_output(
            task.src.info.nbytes + task.dst.info.nbytes
        ),
    )


def _plan_narrow_rows(
    plan: CpuPlan, task: Softmax, width: int, cycles: float, arguments: dict[str, Any]
) -> None:
    plan.step(
        "softmax, narrow rows",
        softmax_narrow_rows,
        height=task.src.shape[0],
        width=width,
        pitches=(task.src.steps[0], task.dst.steps[0]),
        units=Units(ceil_div(task.src.shape[0], plan.target.lanes), cycles),
        **arguments,
        log=task.log,
    )


def softmax_narrow_rows(
    src: Ptr,
    dst: Ptr,
    beta: Scalar | None,
    finish: VectorFormula,
    height: Scalar,
    width: Scalar,
    pitches: tuple[Scalar, Scalar],
    units: Span,
    *,
    log: bool,
) -> None:
    """As `softmax_short_rows`, for a view or a width that varies. It transposes in squares."""
    lanes = current_target().lanes
    transposed = Ptr.on_stack(FLOAT32, _NARROW_VECTORS * lanes * lanes)

    def columns() -> Iterator[Strip]:
        with loop(width) as column:
            yield Strip.nth(column, lanes)

    with loop(units) as unit:
        rows = [minimum(unit * lanes + n, height - 1) for n in range(lanes)]
        with loop(0, width, lanes) as left:
            strip = Strip(left, minimum(width - left, lanes), lanes)
            square = [(src + row * pitches[0]).load(strip).to(FLOAT32) for row in rows]
            for n, column in enumerate(transpose(square)):
                transposed.store(Strip.nth(left + n, lanes), column)
        _normalize(
            transposed,
            transposed,
            beta,
            lambda result: result,
            sweep=columns,
            across=lambda own, combine: own,
            lanes=lanes,
            total=FLOAT32,
            prefetch_distance=None,
            log=log,
        )
        for strip in strips(width):
            places = [Strip.nth(strip.offset + n, lanes) for n in range(lanes)]
            for place, row in zip(places, transpose([*map(transposed.load, places)]), strict=True):
                transposed.store(place, row)
            with loop(minimum(height - unit * lanes, lanes)) as line:
                result = finish(transposed.load(Strip.nth(strip.offset + line, lanes)))
                (dst + (unit * lanes + line) * pitches[1]).store(strip, result)


def softmax_rows(
    src: Ptr,
    dst: Ptr,
    beta: Scalar | None,
    finish: VectorFormula,
    rows: Span,
    *,
    width: Index,
    pitches: tuple[Index, Index],
    lanes: int,
    total: DType,
    log: bool,
    prefetches_output: bool,
) -> None:
    with loop(rows) as row:
        _normalize(
            src + row * pitches[0],
            dst + row * pitches[1],
            beta,
            finish,
            sweep=lambda: tapering_strips(width, lanes, current_target().lanes),
            across=Vec.fold,
            lanes=lanes,
            total=total,
            prefetch_distance=pitches[0],
            log=log,
            prefetches_output=prefetches_output,
        )


def softmax_short_rows(
    src: Ptr,
    dst: Ptr,
    beta: Scalar | None,
    finish: VectorFormula,
    whole_groups: Scalar,
    units: Span,
    *,
    width: int,
    rows_left: Index,
    log: bool,
) -> None:
    """A unit is a group of rows. It is transposed, so that each lane is a softmax of its own."""
    lanes = current_target().lanes
    transposed = Ptr.on_stack(FLOAT32, width * lanes)
    columns = [Strip.nth(n, lanes) for n in range(width)]
    with loop(units) as unit:
        group_rows = where(unit < whole_groups, lanes, rows_left)
        # The option 0 stands for a count that only the run knows.
        last_rows = (rows_left or lanes) if isinstance(rows_left, int) else 0
        for option in cases(group_rows, (lanes, last_rows)):
            rows = option or rows_left
            x, y, size = src + unit * (lanes * width), dst + unit * (lanes * width), rows * width
            most = size if isinstance(size, int) else lanes * width
            parts = [x.load(_piece(n, size, lanes)) for n in range(0, most, lanes)]
            joined = concat([part.to(FLOAT32) for part in parts]).resized(lanes * width)
            for column, cell in zip(columns, deinterleave(joined, width), strict=True):
                transposed.store(column, cell)
            _normalize(
                transposed,
                transposed,
                beta,
                lambda result: result,
                sweep=lambda: iter(columns),
                across=lambda own, combine: own,
                lanes=lanes,
                total=FLOAT32,
                prefetch_distance=None,
                log=log,
            )
            results = interleave([transposed.load(column) for column in columns])
            for start in range(0, most, 4 * lanes):
                count = min(4 * lanes, most - start)
                strip = _piece(start, size, lanes_for(count, 4 * lanes))
                y.store(strip, finish(results.part(start, count).resized(strip.lanes)))


def _piece(start: int, size: Index, lanes: int) -> Strip:
    return Strip(start, minimum(maximum(size - start, 0), lanes), lanes)


def softmax_columns(
    src: Ptr,
    dst: Ptr,
    beta: Scalar | None,
    finish: VectorFormula,
    units: Span,
    *,
    height: int,
    width: int,
    total: DType,
    lanes: int,
    log: bool,
) -> None:
    """A unit is a strip of columns, and each lane is a softmax of its own."""
    with loop(units) as unit:
        plane, index = coordinates(unit, (0, ceil_div(width, lanes)))
        start = plane * (height * width) + index * lanes
        for count in part_sizes(index, width, lanes):

            def sweep(count: int = count) -> Iterator[Strip]:
                with loop(height) as row:
                    yield Strip(row * width, count, lanes)

            _normalize(
                src + start,
                dst + start,
                beta,
                finish,
                sweep=sweep,
                across=lambda own, combine: own,
                lanes=lanes,
                total=total,
                prefetch_distance=lanes,
                log=log,
            )


def _sum_type(terms: int) -> DType:
    return FLOAT32 if largest(terms) <= _MAX_FLOAT32_TERMS else FLOAT64


def _normalize(
    x: Ptr,
    y: Ptr,
    beta: Scalar | None,
    finish: Callable[[Vec], Vec],
    *,
    sweep: Callable[[], Iterator[Strip]],
    across: Callable[[Vec, Callable[[Vec, Vec], Vec]], Vec],
    lanes: int,
    total: DType,
    prefetch_distance: Index | None,
    log: bool,
    prefetches_output: bool = False,
) -> None:
    """``sweep`` loops over the elements, and ``across`` combines the lanes of one softmax."""

    def load(strip: Strip) -> Vec:
        # Lanes beyond the strip are -inf, and exp(-inf) adds exactly nothing to the sum.
        return strip.masked(x.load(strip).to(FLOAT32), -math.inf)

    # Subtracting the peak keeps every exponent at or below zero, so exp cannot overflow.
    # The peak may miss a NaN, but the sum will not.
    peaks = Var(Vec.full(-math.inf, FLOAT32, lanes))
    for strip in sweep():
        peaks.value = maximum(peaks.value, load(strip).resized(lanes, -math.inf))
    peak = across(peaks.value, maximum)

    def exponent(strip: Strip) -> Vec:
        return load(strip) - peak if beta is None else (load(strip) - peak) * beta

    keeps_weights = y.dtype == FLOAT32 and not log
    # The registers of a row's strip are added up first, which leaves less to widen and to hold.
    kept = min(lanes, current_target().lanes) if peak.lanes == 1 else lanes
    sums = Var(Vec.full(0, total, kept))

    def add(weights: Vec) -> None:
        sums.value += combine_all(Vec.__add__, weights.parts(kept)).to(total)

    for strip in sweep():
        weights = exp_nonpositive(exponent(strip))
        # This pass is bound by arithmetic, which leaves time to fetch what comes next.
        if prefetch_distance is not None:
            for line in range(0, strip.most, CACHE_LINE // x.dtype.itemsize):
                (x + strip.offset + (prefetch_distance + line)).prefetch(level=2)
                if prefetches_output:
                    (y + strip.offset + (_OUTPUTS_AHEAD + line)).prefetch(level=1)
        if keeps_weights:
            y.store(strip, weights)
        add(weights)

    # The peak contributes 1, so the sum is never zero.
    weight = across(sums.value, Vec.__add__).to(FLOAT32)
    if log:
        # Added to the peak's 1, a small sum loses its digits, so it is redone without the peak.
        others, is_small = Var(weight - 1), weight < 1.0625
        with when(is_small.to(INT32).any()):
            sums.value = 0
            for strip in sweep():
                weights = exp_nonpositive(exponent(strip))
                add(where(weights.eq(1), 0, weights))
            others.value = where(is_small, across(sums.value, Vec.__add__).to(FLOAT32), weight - 1)
        correction = log1p(others.value)
    else:
        correction = 1 / weight
    for strip in sweep():
        if log:
            result = exponent(strip) - correction
        else:
            weights = y.load(strip) if keeps_weights else exp_nonpositive(exponent(strip))
            result = weights * correction
        y.store(strip, finish(result))
