"""Pooling of single-channel planes, as NCHW has them, with neighbouring outputs in the lanes."""

import numpy as np

from opslib._core.arrays import round_up
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.formulas.folds import identity
from opslib._lowering.ir.tasks.pooling import Pool
from opslib._lowering.ir.tensors import Written
from opslib._lowering.rules.pooling import may_overflow
from opslib.cpu._codegen import (
    Ptr,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    current_target,
    loop,
    strips,
    when,
)
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, Scratch, Units
from opslib.ops._sliding import Axis
from ..common.coordinates import coordinates
from ..common.folds import COMBINE, combine_all
from ..common.sliding import Walk, real_taps
from .overflow import OverflowCheck

_MAX_STRIDE = 4
_MAX_TAPS = 16
_MAX_WIDTH = 2**16


def suits_planes(task: Pool) -> bool:
    columns = task.columns
    is_modest = columns.stride <= _MAX_STRIDE and columns.taps <= _MAX_TAPS
    is_dense = task.src.shape[-1] == 1 and not (task.rows.varies or columns.varies)
    return is_dense and is_modest and _line_length(columns, 1) <= _MAX_WIDTH


def _line_length(columns: Axis, lanes: int) -> int:
    reached = round_up(columns.outputs, lanes) * columns.stride + columns.reach
    return round_up(max(reached, columns.before + columns.size + lanes), lanes)


def plan_pool_planes(plan: CpuPlan, task: Pool) -> None:
    rows, columns, lanes = task.rows, task.columns, plan.target.lanes
    counts = [real_taps(columns, n, padded=task.count_padding) for n in range(columns.outputs)]
    lines = task.src.shape[0] * rows.outputs
    cycles = lines * (10 + (columns.size * rows.taps + 2 * columns.outputs * columns.taps) / lanes)
    plan.step(
        f"{task.fold} over planes",
        pool_planes,
        src=task.src,
        dst=Written(task.dst),
        load=task.load,
        finish=task.finish,
        taps_across=np.array([stop - first for first, stop in counts], FLOAT32),
        lines=Scratch(2 * _line_length(columns, lanes), task.load.dtype),
        units=Units(lines, cycles),
        rows=rows,
        columns=columns,
        fold=task.fold,
        count_padding=task.count_padding,
        is_checked=may_overflow(task),
    )


def pool_planes(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    taps_across: Ptr,
    lines: Ptr,
    units: Span,
    *,
    rows: Axis,
    columns: Axis,
    fold: str,
    count_padding: bool,
    is_checked: bool,
) -> None:
    """A unit is a row of the output. Its windows are folded downward into a line, then across.

    The line of the next row is made first: a load that straddles two recent stores would stall.
    """
    lanes, nothing = current_target().lanes, identity(fold, load.dtype)
    length = _line_length(columns, lanes)
    check = OverflowCheck(lanes) if is_checked else None
    for strip in strips(2 * length):
        lines.store(strip, nothing)

    def fold_down(unit: Vec) -> None:
        plane, row = coordinates(unit, (0, rows.outputs))
        top = src + (plane * rows.size + row * rows.stride - rows.before) * columns.size
        line, taps = lines + ((unit & 1) * length + columns.before), real_taps(rows, row)
        for strip in strips(columns.size, min(4 * lanes, 1 << columns.size.bit_length() - 1)):
            narrow = strip._replace(lanes=1 << (strip.length - 1).bit_length())
            total = Var(Vec.full(nothing, load.dtype, narrow.lanes))
            with loop(*taps) as tap:
                cells = (top + tap * (rows.dilation * columns.size)).load(narrow)
                total.value = COMBINE[fold](load(cells), total.value)
            line.store(narrow, total.value)

    def fold_across(unit: Vec) -> None:
        first, stop = real_taps(rows, unit % rows.outputs, padded=count_padding)
        line, high = lines + (unit & 1) * length, scalar(stop - first).to(FLOAT32)
        for strip in strips(columns.outputs):
            starts = (
                strip.offset * columns.stride + n * columns.dilation for n in range(columns.taps)
            )
            spans = (line.load(Strip.whole(start, lanes * columns.stride)) for start in starts)
            cells = [span.shuffle(range(0, span.lanes, columns.stride)) for span in spans]
            total = combine_all(COMBINE[fold], cells)
            if check:
                check.watch([total])
            result = finish(total, taps_across.load(strip, fill=1) * high)
            (dst + unit * columns.outputs).store(strip, result)

    with loop(units.begin, units.end + 1) as unit:
        with when(unit < units.end):
            fold_down(unit)
        with when(unit > units.begin):
            fold_across(unit - 1)
    if check:
        check.repair(
            src,
            dst,
            finish,
            units,
            Walk(rows, columns, 1, 1, (rows.size * columns.size, columns.size, 1), 1, 1),
            count_padding,
        )
