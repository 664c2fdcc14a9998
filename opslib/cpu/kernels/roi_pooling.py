"""RoiPool, with channels in the lanes."""

import numpy as np

from ..._arrays import ceil_div
from ..._lowering.box_tasks import RoiPooling
from ..._lowering.folds import identity
from ..._lowering.plan import Written
from ..._tensor_info import INT32, INT64
from .._step import CpuPlan, Units
from ..codegen import Ptr, Scalar, Span, Var, VectorFormula, loop, strips, where
from ._folds import COMBINE
from ._indexing import rows_of

_TYPICAL_CELLS = 9


def plan_roi_pooling(plan: CpuPlan, task: RoiPooling) -> None:
    _, height, width, channels = task.src.shape
    rois, bins_down, bins_across, _ = task.dst.shape
    register = plan.target.vector_bytes // task.load.dtype.itemsize
    cycles_a_bin = 30 + 2 * _TYPICAL_CELLS * ceil_div(channels, register)
    plan.step(
        "roi pooling",
        pool_rois,
        *(task.src, task.rois, Written(task.dst), task.image, task.rows, task.columns),
        *(task.load, task.finish, task.zero[()]),
        *map(np.int64, (height, width, bins_down, bins_across)),
        Units(rois * bins_down, rois * bins_down * bins_across * cycles_a_bin),
        channels=channels,
        lanes=min(4 * register, 1 << (channels - 1).bit_length()),
    )


def pool_rois(
    src: Ptr,
    rois: Ptr,
    dst: Ptr,
    image_of: VectorFormula,
    rows: tuple[VectorFormula, ...],
    columns: tuple[VectorFormula, ...],
    load: VectorFormula,
    finish: VectorFormula,
    zero: Scalar,
    height: Scalar,
    width: Scalar,
    bins_down: Scalar,
    bins_across: Scalar,
    units: Span,
    *,
    channels: int,
    lanes: int,
) -> None:
    """A unit is one row of bins of one roi."""
    with rows_of(units, bins_down) as (roi, part):
        index, x1, y1, x2, y2 = (rois[roi * 5 + n] for n in range(5))
        image = image_of(index).to(INT64)
        with loop(part) as y:
            top, bottom = (edge(y.to(INT32), y1, y2).to(INT64) for edge in rows)
            bottom = where(image < 0, top, bottom)
            with loop(bins_across) as x:
                left, right = (edge(x.to(INT32), x1, x2).to(INT64) for edge in columns)
                start = where((top < bottom) & (left < right), identity("max", load.dtype), zero)
                out = dst + ((roi * bins_down + y) * bins_across + x) * channels
                for strip in strips(channels, lanes):
                    peak = Var(start.broadcast(lanes))
                    with loop(top, bottom) as row:
                        line = src + (image * height + row) * width * channels
                        with loop(left, right) as column:
                            cell = load((line + column * channels).load(strip))
                            peak.value = COMBINE["max"](cell, peak.value)
                    out.store(strip, finish(peak.value))
