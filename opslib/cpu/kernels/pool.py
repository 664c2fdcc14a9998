"""Pooling over windows smaller than the image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._lowering.folds import identity
from ..._lowering.plan import Written
from ..._lowering.tasks import Pool
from ..._tensor_info import FLOAT32
from .._step import CpuPlan, Units
from ..codegen import Index, Ptr, Span, Strip, Vec, VectorFormula, overlapping_strips
from ..codegen.values import scalar
from ._folds import COMBINE
from ._sliding import Place, Walk, real_taps, slide
from .pool_planes import plan_pool_planes, suits_planes


def plan_pool(plan: CpuPlan, task: Pool) -> None:
    if suits_planes(task):
        plan_pool_planes(plan, task)
        return
    images, _, _, channels = task.src.shape
    register = plan.target.vector_bytes // task.load.dtype.itemsize
    overlap = task.columns.reach > task.columns.stride
    lanes = min((2 if overlap else 4) * register, 1 << channels.bit_length() - 1)
    taps = task.rows.taps * task.columns.taps
    plan.step(
        f"sliding {task.fold}",
        pool,
        *(task.src, Written(task.dst), task.load, task.finish),
        Units(
            images * task.rows.outputs, task.dst.info.size / min(register, channels) * (taps + 2)
        ),
        walk=Walk.of(task, most=4 if overlap else 1),
        fold=task.fold,
        lanes=lanes,
        count_padding=task.count_padding,
    )


def pool(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    units: Span,
    *,
    walk: Walk,
    fold: str,
    lanes: int,
    count_padding: bool,
) -> None:
    slide(src, units, walk, _Pooling(dst, walk, fold, load, finish, lanes, count_padding))


@dataclass
class _Pooling:
    dst: Ptr
    walk: Walk
    fold: str
    convert: VectorFormula
    finish: VectorFormula
    lanes: int
    count_padding: bool
    finished_together = 1

    def strips(self) -> Iterator[Strip]:
        return overlapping_strips(self.walk.dst_channels, self.lanes, self.lanes)

    def start(self, strip: Strip) -> Vec:
        return Vec.full(identity(self.fold, self.convert.dtype), self.convert.dtype, strip.lanes)

    def load(self, cell: Ptr, strip: Strip) -> Vec:
        return self.convert(cell.load(strip))

    def weight(self, tap: Index, strip: Strip) -> None:
        return None

    def add(self, total: Vec, cell: Vec, weight: Vec | None) -> Vec:
        return COMBINE[self.fold](cell, total)

    def store(self, strip: Strip, totals: Sequence[tuple[Vec, Place]]) -> None:
        for total, place in totals:
            count = place.real_taps
            if self.count_padding:
                _, high = real_taps(self.walk.rows, place.row, padded=True)
                _, wide = real_taps(self.walk.columns, place.column, padded=True)
                count = high * wide
            result = self.finish(total, scalar(count).to(FLOAT32))
            (self.dst + place.pixel * self.walk.dst_pitch).store(strip, result)
