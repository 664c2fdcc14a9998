"""Pooling over windows smaller than the image, one axis at a time where that is less work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOAT32, DType
from opslib._lowering.ir.formulas.folds import identity
from opslib._lowering.ir.tasks.pooling import Pool
from opslib._lowering.ir.tensors import Written
from opslib._lowering.rules.pooling import is_global_average, may_overflow
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    current_target,
    loop,
    overlapping_strips,
    strips,
)
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, MayVary, Scratch, Units, kernel_for
from opslib.ops._sliding import Axis
from ..common.coordinates import coordinates
from ..common.folds import COMBINE
from ..common.sliding import Place, Walk, real_taps, slide
from .overflow import OverflowCheck, plan_global_average
from .planes import plan_pool_planes, suits_planes

# Folding one axis at a time must save this much to repay its second loop.
_BY_AXIS_MARGIN = 1.125


@kernel_for(Pool)
def plan_pool(plan: CpuPlan, task: Pool) -> None:
    if is_global_average(task):
        plan_global_average(plan, task)
        return
    if suits_planes(task):
        plan_pool_planes(plan, task)
        return
    images, _, _, channels = task.src.shape
    register = plan.target.vector_bytes // task.load.dtype.itemsize
    overlap = task.columns.reach > task.columns.stride
    lanes = min((2 if overlap else 4) * register, 1 << channels.bit_length() - 1)
    rows, columns = task.rows, task.columns
    # Vectors for each output.
    vectors = max(channels / register, ceil_div(channels, lanes))
    walk = Walk.of(task, most=4 if overlap else 1)
    crowding = 2 if _is_crowded(plan, walk, task.src.dtype) else 1
    at_once = vectors * rows.taps * columns.taps * crowding
    down = (rows.taps + 2) * channels / register * largest(columns.size) / largest(columns.outputs)
    by_axis = _BY_AXIS_MARGIN * (down + vectors * columns.taps)
    if rows.varies or columns.varies or walk.src_steps[2] != channels:
        by_axis = at_once
    line = Scratch(columns.size * channels, task.load.dtype) if by_axis < at_once else None
    cycles = task.dst.info.size / channels * (min(at_once, by_axis) + 2 * vectors)
    plan.step(
        f"sliding {task.fold}, one axis at a time" if line else f"sliding {task.fold}",
        pool,
        src=task.src,
        dst=Written(task.dst),
        load=task.load,
        finish=task.finish,
        line=line,
        units=Units(images * rows.outputs, cycles),
        walk=MayVary(walk),
        fold=task.fold,
        lanes=lanes,
        count_padding=task.count_padding,
        is_checked=may_overflow(task),
    )


def _is_crowded(plan: CpuPlan, walk: Walk, dtype: DType) -> bool:
    """Whether the cells of a tile fall in so few sets of L1 that they evict each other."""
    cells = walk.rows.taps * ((walk.tile - 1) * walk.columns.stride + walk.columns.taps)
    return cells > plan.machine.l1_lines(walk.src_channels * dtype.itemsize)


def pool(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    line: Ptr | None,
    units: Span,
    *,
    walk: Walk,
    fold: str,
    lanes: int,
    count_padding: bool,
    is_checked: bool,
) -> None:
    """With a ``line``, the rows of a window are folded into it first, and then its columns."""
    check = OverflowCheck(min(lanes, current_target().lanes)) if is_checked else None
    pooling = _Pooling(dst, walk, fold, load, finish, lanes, count_padding, load.dtype, check)
    if line is None:
        slide(src, units, walk, pooling)
    else:
        _pool_by_axis(src, load, line, units, pooling)
    if check:
        check.repair(src, dst, finish, units, walk, count_padding)


def _pool_by_axis(
    src: Ptr, load: VectorFormula, line: Ptr, units: Span, pooling: "_Pooling"
) -> None:
    dst, walk, fold, count_padding = pooling.dst, pooling.walk, pooling.fold, pooling.count_padding
    rows, length = walk.rows, walk.columns.size * walk.src_channels
    across = walk._replace(rows=Axis(1, 1))
    with loop(units) as unit:
        image, row = coordinates(unit, (0, rows.outputs))
        top = src + (
            image * walk.src_steps[0] + (row * rows.stride - rows.before) * walk.src_steps[1]
        )
        first, stop = real_taps(rows, row)
        for strip in strips(length, 4 * current_target().vector_bytes // line.dtype.itemsize):
            total = Var(Vec.full(identity(fold, line.dtype), line.dtype, strip.lanes))
            with loop(first, stop) as tap:
                cells = (top + tap * (rows.dilation * walk.src_steps[1])).load(strip)
                total.value = COMBINE[fold](load(cells), total.value)
            line.store(strip, total.value)
        high = real_taps(rows, row, padded=True)[1] if count_padding else stop - first
        out = dst + unit * (walk.columns.outputs * walk.dst_pitch)
        of_line = replace(pooling, dst=out, walk=across, convert=None, height=high)
        slide(line, Span(scalar(0), scalar(1)), across, of_line)


@dataclass
class _Pooling:
    dst: Ptr
    walk: Walk
    fold: str
    convert: VectorFormula | None
    finish: VectorFormula
    lanes: int
    count_padding: bool
    dtype: DType
    check: OverflowCheck | None
    # How many input rows were already folded into each cell, for an average's divisor.
    height: Index = 1
    finished_together = 1

    def strips(self) -> Iterator[Strip]:
        return overlapping_strips(self.walk.dst_channels, self.lanes, self.lanes)

    def start(self, strip: Strip) -> Vec:
        return Vec.full(identity(self.fold, self.dtype), self.dtype, strip.lanes)

    def load(self, cell: Ptr, strip: Strip) -> Vec:
        return self.convert(cell.load(strip)) if self.convert else cell.load(strip)

    def weight(self, tap: Index, strip: Strip) -> None:
        return None

    def add(self, total: Vec, cell: Vec, weight: Vec | None) -> Vec:
        return COMBINE[self.fold](cell, total)

    def store(self, strip: Strip, totals: Sequence[tuple[Vec, Place]]) -> None:
        if self.check:
            self.check.watch([total for total, _ in totals])
        for total, place in totals:
            count = place.real_taps
            if self.count_padding:
                _, high = real_taps(self.walk.rows, place.row, padded=True)
                _, wide = real_taps(self.walk.columns, place.column, padded=True)
                count = high * wide
            result = self.finish(total, scalar(count * self.height).to(FLOAT32))
            (self.dst + place.pixel * self.walk.dst_pitch).store(strip, result)
