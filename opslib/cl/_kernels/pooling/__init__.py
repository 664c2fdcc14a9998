"""Plans pooling, on the sliding-window kernel in `sliding.cl` or as a reduction."""

from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import FLOAT64
from opslib._lowering.ir.formulas.folds import combining, identity
from opslib._lowering.ir.formulas.tracing import literal, trace
from opslib._lowering.ir.tasks.pooling import Pool
from opslib._lowering.ir.tensors import Written
from opslib._lowering.rules.pooling import HEADROOM, global_average, is_global_average, may_overflow
from opslib.cl._formulas import c_literal
from opslib.cl._plan import ClPlan, kernel_for
from ..common.sliding import LANES_PER_ITEM, MAX_UNROLLED_TAPS, rows_per_item, sliding_layout

_MOST_UNROLLED_SIDE = 5


def _suits_unrolling(task: Pool) -> bool:
    rows, columns = task.rows, task.columns
    if varies(rows.taps, columns.taps, rows.stride, task.src.shape[1:]):
        return False
    is_small = max(rows.taps, rows.stride, columns.taps) <= _MOST_UNROLLED_SIDE
    is_whole = task.src.shape[-1] % LANES_PER_ITEM == 0 and all(task.src.shape[1:])
    return is_small and is_whole and rows.dilation == 1


@kernel_for(Pool)
def plan_pool(plan: ClPlan, task: Pool) -> None:
    if is_global_average(task):
        plan.add(global_average(task, FLOAT64))
        return
    axes, counted = (task.rows, task.columns), []
    for axis in axes:
        counted += [-axis.before, axis.size + axis.after] if task.count_padding else [0, axis.size]
    total = task.load.dtype
    is_mostly_padding = any(axis.taps > max(largest(axis.size), MAX_UNROLLED_TAPS) for axis in axes)
    run = 1 if is_mostly_padding else rows_per_item(plan, task)
    items, sizes = sliding_layout(task, LANES_PER_ITEM, run)
    headroom = trace(lambda: literal(HEADROOM, total)) if may_overflow(task) else None
    plan.step(
        f"sliding {task.fold}",
        "sliding",
        groups=plan.groups_for(items),
        sizes=sizes | {"COUNTED": counted},
        LANES=LANES_PER_ITEM,
        IS_MOSTLY_PADDING=int(is_mostly_padding),
        IS_UNROLLED=int(plan.specialises(task.dst.info.size) and _suits_unrolling(task)),
        RUN=run,
        tensors={"src": task.src, "dst": Written(task.dst)},
        formulas={
            "load": task.load,
            "combine": combining(task.fold, total),
            "finish": task.finish,
            "headroom": headroom,
        },
        IDENTITY=c_literal(identity(task.fold, total), total),
    )
