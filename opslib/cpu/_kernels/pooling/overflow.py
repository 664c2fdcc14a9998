"""Repairing averages whose float32 sums overflowed. It runs only if some sum was not finite."""

import math
from collections.abc import Sequence

from opslib._core.arguments import FLOAT32_MAX
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.tasks.pooling import Pool
from opslib._lowering.ir.tensors import Written
from opslib._lowering.rules.pooling import HEADROOM, global_average
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Var,
    Vec,
    VectorFormula,
    current_target,
    loop,
    strips,
    when,
)
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, MayVary, Units
from ..common.coordinates import coordinates
from ..common.folds import combine_all
from ..common.sliding import Walk, real_taps


class OverflowCheck:
    """Detects overflow by adding up all the windows' sums: the total is finite only if they are."""

    def __init__(self, lanes: int) -> None:
        self.total = Var(Vec.full(0, FLOAT32, lanes))

    def watch(self, sums: Sequence[Vec]) -> None:
        lanes = self.total.value.lanes
        parts = [part for x in sums for part in x.parts(lanes)]
        self.total.value += combine_all(Vec.__add__, parts)

    def repair(
        self, src: Ptr, dst: Ptr, finish: VectorFormula, units: Span, walk: Walk, padded: bool
    ) -> None:
        """A unit is a row of outputs. ``padded`` says whether padding counts toward an average."""
        has_failed = (~(abs(self.total.value) < math.inf)).any()
        with when(has_failed, rarely=True), loop(units) as unit:
            _repair_row(src, dst, finish, unit, walk, padded)


def _repair_row(
    src: Ptr, dst: Ptr, finish: VectorFormula, unit: Scalar, walk: Walk, padded: bool
) -> None:
    """Redoes only the outputs that overflowed, so that results do not depend on the threads."""
    rows, columns, channels = walk.rows, walk.columns, walk.src_channels
    image, row = coordinates(unit, (0, rows.outputs))
    above, below = (finish(scalar(x, FLOAT32), scalar(1, FLOAT32)) for x in (math.inf, -math.inf))
    with loop(columns.outputs) as column, loop(channels) as channel:
        out = dst + ((unit * columns.outputs + column) * walk.dst_pitch + channel)
        with when(out[0].eq(above) | out[0].eq(below) | out[0].ne(out[0])):
            total, size = (Var(scalar(0, FLOAT32)) for _ in range(2))
            with loop(*real_taps(rows, row)) as u, loop(*real_taps(columns, column)) as v:
                y = row * rows.stride + u * rows.dilation - rows.before
                x = column * columns.stride + v * columns.dilation - columns.before
                place = zip((image, y, x), walk.src_steps, strict=True)
                cell = src[sum((at * step for at, step in place), channel)] * HEADROOM
                total.value += cell
                size.value += abs(cell)
            counted = (real_taps(*pair, padded=padded) for pair in ((rows, row), (columns, column)))
            high, wide = (stop - first for first, stop in counted)
            with when(size.value > FLOAT32_MAX * HEADROOM / 2):
                out[0] = finish(total.value, scalar(high * wide).to(FLOAT32) * HEADROOM)


def plan_global_average(plan: CpuPlan, task: Pool) -> None:
    """Sums in float32 and then checks for overflow, which is quicker than summing in float64."""
    plan.add(global_average(task, FLOAT32))
    plan.step(
        "overflow check",
        check_averages,
        src=task.src,
        dst=Written(task.dst),
        finish=task.finish,
        units=Units(1, task.dst.info.size / 4),
        images=MayVary(task.dst.shape[0]),
        walk=Walk.of(task, most=1),
    )


def check_averages(
    src: Ptr, dst: Ptr, finish: VectorFormula, units: Span, *, images: int, walk: Walk
) -> None:
    lanes = 4 * current_target().lanes
    check = OverflowCheck(lanes)
    with loop(units):
        for strip in strips(images * walk.dst_channels, lanes):
            check.watch([dst.load(strip)])
    check.repair(src, dst, finish, Span(scalar(0), scalar(images)), walk, False)
