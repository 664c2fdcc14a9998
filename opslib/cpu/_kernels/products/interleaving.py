"""Gathers the phases of a transposed convolution into one image. All offsets are in bytes.

The phases come from at most four ordinary convolutions, each for those with one number of taps.
"""

from opslib._core.tensor_info import INT64, UINT8
from opslib._lowering.ir.tasks.products import Interleaving, Origins
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import Ptr, Scalar, Span, loop
from opslib.cpu._plan import CpuPlan, Units, kernel_for
from ..common.coordinates import rows_of
from ..movement.copy import copy_run


@kernel_for(Interleaving)
def plan_interleaving(plan: CpuPlan, task: Interleaving) -> None:
    images, height, width, channels = task.dst.shape
    pixels, itemsize = images * height * width, task.dst.dtype.itemsize

    def by_bytes(origins: Origins) -> Origins:
        return origins._replace(offsets=origins.offsets * itemsize)

    plan.step(
        "interleave phases",
        interleave,
        sources=tuple(source.viewed((0,), UINT8) for source in task.sources),
        dst=Written(task.dst.viewed((0,), UINT8)),
        image_strides=task.image_strides * itemsize,
        rows=by_bytes(task.rows),
        columns=by_bytes(task.columns),
        height=height,
        width=width,
        units=Units(pixels, task.dst.info.nbytes / plan.machine.copy_bandwidth + 2 * pixels),
        parts_across=task.rows.offsets.shape[1],
        pixel=channels * itemsize,
    )


def interleave(
    sources: tuple[Ptr, ...],
    dst: Ptr,
    image_strides: Ptr,
    rows: tuple[Ptr, Ptr],
    columns: tuple[Ptr, Ptr],
    height: Scalar,
    width: Scalar,
    units: Span,
    *,
    parts_across: int,
    pixel: int,
) -> None:
    """A unit is one pixel of the output."""
    (row_parts, row_offsets), (column_parts, column_offsets) = rows, columns
    parts_down = len(sources) // parts_across
    origins, starts = Ptr.on_stack(INT64, len(sources)), Ptr.on_stack(INT64, parts_across)
    for n, source in enumerate(sources):
        origins[n] = source.address

    with rows_of(units, width) as (row, part):
        image, y = row // height, row % height
        down = row_parts[y].to(INT64)
        for across in range(parts_across):
            which = down * parts_across + across
            offset = image * image_strides[which] + row_offsets[y * parts_across + across]
            starts[across] = origins[which] + offset
        with loop(part) as x:
            start = starts[column_parts[x] if parts_across > 1 else 0]
            cell = Ptr.at(start + column_offsets[x * parts_down + down], UINT8)
            copy_run(cell, dst + (row * width + x) * pixel, pixel)
