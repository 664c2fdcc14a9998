"""RoiAlign, with channels in the lanes.

Bilinear weights are separable, so the samples of a bin come down to a list of taps on each axis:
a cell and its total weight. A cell that several samples touch is then read only once.
"""

from typing import NamedTuple

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import FLOAT32, INT32, INT64
from opslib._lowering.ir.tasks.detection import RoiSampling
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Var,
    Vec,
    VectorFormula,
    loop,
    maximum,
    minimum,
    multiply_add,
    strips,
    when,
    where,
)
from opslib.cpu._plan import CpuPlan, Record, Scratch, Units, kernel_for
from ..common.coordinates import lanes_for, rows_of

_TYPICAL_TAPS = 9


class _Taps(NamedTuple):
    cells: Ptr
    weights: Ptr


def _room_for_taps(count: int) -> Record:
    return Record(_Taps, cells=Scratch(count, INT32), weights=Scratch(count, FLOAT32))


@kernel_for(RoiSampling)
def plan_roi_sampling(plan: CpuPlan, task: RoiSampling) -> None:
    _, height, width, channels = task.src.shape
    rois, bins_down, bins_across, _ = task.dst.shape
    vectors = rois * bins_down * bins_across * ceil_div(channels, plan.target.lanes)
    plan.step(
        "roi sampling",
        sample_rois,
        src=task.src,
        rois=task.rois,
        dst=Written(task.dst),
        image_of=task.image,
        rows=task.rows,
        columns=task.columns,
        load=task.load,
        finish=task.finish,
        height=height,
        width=width,
        bins_down=bins_down,
        bins_across=bins_across,
        down=_room_for_taps(height),
        across=_room_for_taps(bins_across * width),
        column_starts=Scratch(bins_across + 1, INT64),
        units=Units(rois * bins_down, vectors * 2 * _TYPICAL_TAPS + rois * bins_down * 100),
        channels=channels,
        lanes=lanes_for(channels, 4 * plan.target.lanes),
    )


def sample_rois(
    src: Ptr,
    rois: Ptr,
    dst: Ptr,
    image_of: VectorFormula,
    rows: tuple[VectorFormula, ...],
    columns: tuple[VectorFormula, ...],
    load: VectorFormula,
    finish: VectorFormula,
    height: Scalar,
    width: Scalar,
    bins_down: Scalar,
    bins_across: Scalar,
    down: _Taps,
    across: _Taps,
    column_starts: Ptr,
    units: Span,
    *,
    channels: int,
    lanes: int,
) -> None:
    """A unit is one row of bins of one roi."""
    with rows_of(units, bins_down) as (roi, part):
        index, x1, y1, x2, y2 = (rois[roi * 5 + n] for n in range(5))
        image = image_of(index).to(INT64)
        left, bin_width, x_samples = (formula(x1, x2) for formula in columns)
        top, bin_height, y_samples = (formula(y1, y2) for formula in rows)
        y_samples = where(image < 0, 0, y_samples)
        samples = maximum(x_samples * y_samples, 1)

        column_starts[0] = 0
        with loop(bins_across) as x:
            first = column_starts[x]
            own = _Taps(across.cells + first, across.weights + first)
            column_starts[x + 1] = first + _list_taps(own, x, left, bin_width, x_samples, width)

        with loop(part) as y:
            row_count = _list_taps(down, y, top, bin_height, y_samples, height)
            with loop(bins_across) as x:
                out = dst + ((roi * bins_down + y) * bins_across + x) * channels
                first, stop = column_starts[x], column_starts[x + 1]
                for strip in strips(channels, lanes):
                    total = Var(Vec.full(0, FLOAT32, lanes))
                    with loop(row_count) as i:
                        line = src + (image * height + down.cells[i].to(INT64)) * width * channels
                        share = down.weights[i] / samples
                        with loop(first, stop) as j:
                            cell = load((line + across.cells[j].to(INT64) * channels).load(strip))
                            weight = share * across.weights[j]
                            total.value = multiply_add(cell, weight, total.value)
                    out.store(strip, finish(total.value))


def _list_taps(
    taps: _Taps, number: Scalar, start: Scalar, size: Scalar, samples: Scalar, extent: Scalar
) -> Scalar:
    """Lists the taps of one bin, and gives their count. Cells ascend, so ``extent`` bounds it."""
    count = Var(0)

    def add(cell: Scalar, weight: Scalar) -> None:
        # Samples ascend, so a cell that is listed already is one of the last two.
        newest = Var(Vec.full(-1, INT32, 1))
        with when(count.value > 0):
            newest.value = taps.cells[count.value - 1]
        with when(cell > newest.value):
            taps.cells[count.value], taps.weights[count.value] = cell, 0
            count.value += 1
        taps.weights[count.value - 1 - maximum(newest.value - cell, 0).to(INT64)] += weight

    with when(samples > 0):
        # A bin of negative size has the same samples as its mirror image.
        low = start + number.to(FLOAT32) * size + minimum(size, 0)
        step, edge = abs(size) / samples, extent.to(FLOAT32)
        # Only samples near the image are visited, however large the roi. NaN takes the bound.
        first = minimum(maximum((-2 - low) / step - 1, 0), samples).to(INT64)
        stop = maximum(minimum((edge + 1 - low) / step + 2, samples), 0).to(INT64)
        with loop(first, stop) as sample:
            position = low + (sample.to(FLOAT32) + 0.5) * step
            with when((position >= -1) & (position <= edge)):
                inside = minimum(maximum(position, 0), edge - 1)
                cell = inside.to(INT32)
                fraction = inside - cell.to(FLOAT32)
                add(cell, 1 - fraction)
                with when(fraction > 0):
                    add(cell + 1, fraction)
    return count.value
