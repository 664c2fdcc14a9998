"""Weighted sums of rows."""

from opslib._core.arrays import ceil_div
from opslib._lowering.ir.tasks.sampling import WeightedRows
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import ClPlan, kernel_for

_LANES = 4


@kernel_for(WeightedRows)
def plan_weighted_rows(plan: ClPlan, task: WeightedRows) -> None:
    (sets, height, width), (taps, count) = task.src.shape, task.rows.shape
    plan.step(
        "weighted rows",
        "weighted_rows",
        groups=plan.groups_for(items := sets * count * ceil_div(width, _LANES)),
        tensors={
            "src": task.src,
            "rows": task.rows,
            "weights": task.weights,
            "dst": Written(task.dst),
        },
        sizes={"ITEMS": items, "HEIGHT": height, "WIDTH": width, "TAPS": taps, "COUNT": count},
        LANES=_LANES,
    )
