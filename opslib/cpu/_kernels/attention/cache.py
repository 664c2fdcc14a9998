"""Writes rows into a cache."""

from opslib._core.tensor_info import INT64
from opslib._lowering.ir.tasks.attention import RowUpdate
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import Index, Ptr, Scalar, Span, current_target, loop, strips, when, where
from opslib.cpu._plan import CpuPlan, MayVary, Record, Units, kernel_for
from .problem import Heads


@kernel_for(RowUpdate)
def plan_row_update(plan: CpuPlan, task: RowUpdate) -> None:
    batch, planes, count, width = task.rows.shape
    plan.step(
        "rows into a cache",
        update,
        src=task.src,
        rows=Record(Heads, start=task.rows, strides=task.rows.steps[:3]),
        positions=task.positions,
        dst=Written(task.dst),
        planes=planes,
        count=count,
        length=task.src.shape[2],
        capacity=task.dst.shape[2],
        fill=task.fill[()],
        units=Units(batch * planes, task.rows.info.nbytes / plan.machine.memory_bandwidth),
        width=MayVary(width),
        wraps=task.wraps,
    )


def update(
    src: Ptr,
    rows: Heads,
    positions: Ptr,
    dst: Ptr,
    planes: Scalar,
    count: Scalar,
    length: Scalar,
    capacity: Scalar,
    fill: Scalar,
    units: Span,
    *,
    width: Index,
    wraps: bool,
) -> None:
    """A unit is a plane."""
    lanes = current_target().vector_bytes // dst.dtype.itemsize
    with loop(units) as unit:
        batch, plane = unit // planes, unit % planes
        old, new = src + unit * length * width, dst + unit * capacity * width
        with when(src.address.ne(dst.address)):
            for strip in strips(length * width, lanes):
                new.store(strip, old.load(strip))
        for strip in strips((capacity - length) * width, lanes):
            (new + length * width).store(strip, fill)
        start = positions[batch].to(INT64)
        if wraps:
            start = where(start < 0, capacity - 1 - ~start % capacity, start % capacity)
        with when(start < capacity), loop(count) as n:
            at = (start + n) % capacity if wraps else start + n
            with when((at >= 0) & (at < capacity)):
                for strip in strips(width, lanes):
                    (new + at * width).store(strip, rows.row(batch, plane, n).load(strip))
