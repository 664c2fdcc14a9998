"""RoiPool, with channels in the lanes."""

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import INT32, INT64
from opslib._lowering.ir.formulas.folds import identity
from opslib._lowering.ir.tasks.detection import RoiPooling
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import Ptr, Scalar, Span, Var, VectorFormula, loop, strips, where
from opslib.cpu._plan import CpuPlan, Units, kernel_for
from ..common.coordinates import lanes_for, rows_of
from ..common.folds import COMBINE

_TYPICAL_CELLS = 9


@kernel_for(RoiPooling)
def plan_roi_pooling(plan: CpuPlan, task: RoiPooling) -> None:
    _, height, width, channels = task.src.shape
    rois, bins_down, bins_across, _ = task.dst.shape
    register = plan.target.vector_bytes // task.load.dtype.itemsize
    cycles_a_bin = 30 + 2 * _TYPICAL_CELLS * ceil_div(channels, register)
    plan.step(
        "roi pooling",
        pool_rois,
        src=task.src,
        rois=task.rois,
        dst=Written(task.dst),
        image_of=task.image,
        rows=task.rows,
        columns=task.columns,
        load=task.load,
        finish=task.finish,
        zero=task.zero[()],
        height=height,
        width=width,
        bins_down=bins_down,
        bins_across=bins_across,
        units=Units(rois * bins_down, rois * bins_down * bins_across * cycles_a_bin),
        channels=channels,
        lanes=lanes_for(channels, 4 * register),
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
