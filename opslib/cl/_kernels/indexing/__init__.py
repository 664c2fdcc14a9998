"""The kernels of the gathers and TopK."""

from dataclasses import replace

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import UINT64, TensorInfo
from opslib._lowering.ir.formulas.tracing import setting, trace
from opslib._lowering.ir.plan import BoundsCheck
from opslib._lowering.ir.strides import count
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tasks.indexing import Gather, Ranking
from opslib._lowering.ir.tensors import Written, temporary
from opslib.cl._plan import ClPlan, kernel_for

# The sorted runs that one pass of the merge sort joins.
_WAYS = 16


@kernel_for(Ranking)
def plan_ranking(plan: ClPlan, task: Ranking) -> None:
    src, (rows, width), run = task.src, task.src.shape, 1
    wanted = task.dst.shape[1]
    while src is not task.dst:
        is_last = run * _WAYS >= width
        dst = task.dst if is_last else temporary(TensorInfo((rows, width), UINT64))
        plan.step(
            "ranking",
            "sort_keys ranking",
            groups=plan.groups_for(rows * width),
            tensors={"src": src, "dst": Written(dst)},
            formulas={"load": task.load if run == 1 else None},
            sizes={"ITEMS": rows * width, "WIDTH": width, "RUN": run, "WANTED": wanted},
            WAYS=_WAYS,
            IS_LAST=int(is_last),
        )
        src, run = dst, run * _WAYS


@kernel_for(BoundsCheck)
def plan_bounds_check(plan: ClPlan, task: BoundsCheck) -> None:
    """The host checks a copy of ``src``, taken after the step that writes it."""
    # Look-ups with the same indices share their values, but each check needs a step of its own.
    if task.src.buffer not in plan.steps[-1].writes or len(plan.steps) - 1 in plan.checks:
        given, task = task.src, replace(task, src=temporary(task.src.info))
        plan.add(Map(trace(lambda x: x, given.dtype), (given,), task.src))
    plan.checks[len(plan.steps) - 1] = task


@kernel_for(Gather)
def plan_gather(plan: ClPlan, task: Gather) -> None:
    lanes = max(2, 16 // task.src.dtype.itemsize)
    items = count(task.walk) * ceil_div(task.width, lanes)
    plan.step(
        "gather",
        "gather",
        groups=plan.groups_for(items),
        tensors={"src": task.src, "indices": task.indices, "dst": Written(task.dst)},
        formulas={"fill": trace(lambda: setting(task.fill, task.src.dtype))},
        sizes={
            "ITEMS": items,
            "WIDTH": task.width,
            "RANK": len(task.walk),
            "SIZE": [dim.size for dim in task.walk],
            "READ": [dim.strides[0] for dim in task.walk],
            "LOOK_UP": [dim.strides[1] for dim in task.walk],
            "DEPTH": len(task.axes),
            "EXTENT": [dim.size for dim in task.axes],
            "STRIDE": [dim.strides[0] for dim in task.axes],
        },
        LANES=lanes,
    )
