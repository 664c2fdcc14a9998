"""Weighted sums of rows, with the lanes along a row."""

from opslib._core.sizes import largest
from opslib._lowering.ir.tasks.sampling import WeightedRows
from opslib._lowering.ir.tensors import Written
from .._codegen import Ptr, Scalar, Span, Var, Vec, loop, multiply_add, strips, when
from .._plan import CpuPlan, MayVary, Units, kernel_for
from .common.coordinates import lanes_for, rows_of

_VECTORS_AT_ONCE = 4


@kernel_for(WeightedRows)
def plan_weighted_rows(plan: CpuPlan, task: WeightedRows) -> None:
    (sets, height, width), (taps, count), lanes = task.src.shape, task.rows.shape, plan.target.lanes
    is_wide = largest(width) >= 2 * _VECTORS_AT_ONCE * lanes
    plan.step(
        "weighted rows",
        sum_rows,
        src=task.src,
        rows=task.rows,
        weights=task.weights,
        dst=Written(task.dst),
        height=height,
        taps=taps,
        count=count,
        units=Units(sets * count, sets * count * taps * (2 + width / lanes)),
        width=MayVary(width),
        lanes=_VECTORS_AT_ONCE * lanes if is_wide else lanes_for(width, lanes),
    )


def sum_rows(
    src: Ptr,
    rows: Ptr,
    weights: Ptr,
    dst: Ptr,
    height: Scalar,
    taps: Scalar,
    count: Scalar,
    units: Span,
    *,
    width: int,
    lanes: int,
) -> None:
    with rows_of(units, count) as (image, part), loop(part) as number:
        table, out = src + image * height * width, dst + (image * count + number) * width
        for strip in strips(width, lanes):
            total = Var(Vec.full(0, lanes=lanes))
            with loop(taps) as tap:
                row = rows[tap * count + number].to(number.dtype)
                with when(row >= 0):
                    weight = weights[tap * count + number].broadcast(lanes)
                    total.value = multiply_add(
                        (table + row * width).load(strip), weight, total.value
                    )
            out.store(strip, total.value)
