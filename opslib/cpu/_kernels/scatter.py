"""Writing by index. A row has one owner, so the order of its updates never depends on threads."""

from opslib._core.sizes import largest, smallest
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tasks.scatter import Scatter
from opslib._lowering.ir.tensors import Written
from .._codegen import Ptr, Scalar, Span, VectorFormula, loop, strips, when
from .._plan import CpuPlan, MayVary, Units, kernel_for
from .common.coordinates import lanes_for

# Every owner looks at all targets of its group, which only long rows repay.
_LONG_ROW_BYTES = 256
_MOST_OWNERS = 16


@kernel_for(Scatter)
def plan_scatter(plan: CpuPlan, task: Scatter) -> None:
    (groups, count), width = task.targets.shape, task.dst.shape[1]
    is_shared = (
        smallest(width) * task.dst.dtype.itemsize >= _LONG_ROW_BYTES and largest(groups) == 1
    )
    owners = 1 << (min(plan.threads, _MOST_OWNERS) - 1).bit_length() if is_shared else 1
    plan.add(Copy.of_bytes(task.src, task.dst))
    plan.step(
        "scatter",
        scatter_rows,
        targets=task.targets,
        updates=task.updates,
        dst=Written(task.dst),
        combine=task.combine,
        count=count,
        owners=owners,
        units=Units(
            groups * owners,
            groups * count * 3 + 2 * task.updates.info.nbytes / plan.machine.copy_bandwidth,
        ),
        width=MayVary(width),
        lanes=lanes_for(width, plan.target.lanes),
    )


def scatter_rows(
    targets: Ptr,
    updates: Ptr,
    dst: Ptr,
    combine: VectorFormula,
    count: Scalar,
    owners: Scalar,
    units: Span,
    *,
    width: int,
    lanes: int,
) -> None:
    with loop(units) as unit:
        first, owner = unit // owners * count, unit & owners - 1
        with loop(first, first + count) as number:
            target = targets[number]
            with when((target >= 0) & (target & owners - 1).eq(owner)):
                row, update = dst + target * width, updates + number * width
                for strip in strips(width, lanes):
                    row.store(strip, combine(row.load(strip), update.load(strip)))
