"""Reductions over any set of axes, which read the input once.

They run along `rows` if the innermost axis is reduced, and across `columns` if it is kept. Narrow
rows that are kept are first joined into wider ones, to fill the lanes.
"""

from collections.abc import Callable
from dataclasses import replace

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest, smallest, varies
from opslib._core.tensor_info import TensorInfo
from opslib._lowering.ir.formulas.tracing import trace
from opslib._lowering.ir.strides import LoopAxis, collapse, count, dense_strides
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.cpu._plan import CpuPlan, kernel_for
from .columns import plan_columns
from .folding import SMALL_ELEMENTS, Folding
from .rows import plan_rows

# With fewer vectors than this in a row, the lanes that are left over are worth using.
_NARROW_VECTORS = 4
# Rows of a width that varies are short up to this many vectors.
_SHORT_VECTORS = 3
# Costs in vector loads: of starting on a row, and of the step that folds the joined rows' results.
_STEPS_OF_A_ROW = 0.125
_STEPS_OF_A_PASS = 64
# Joining adds a step, after which callers cannot split the kernel's window. It must gain this much.
_JOINING_MARGIN = 1.25


@kernel_for(Reduction)
def plan_reduction(plan: CpuPlan, task: Reduction) -> None:
    shape = task.src.shape
    dims = collapse(shape, dense_strides(shape), task.dst_strides) or [LoopAxis(1, (1, 1))]
    *outer, (width, (_, across)) = dims
    if across != 0 and outer and (joined := _rows_to_join(plan, task, outer[-1].size, width)) > 1:
        _plan_joined(plan, task, dims, joined)
        return
    kept = tuple(LoopAxis(size, (read,)) for size, (read, write) in outer if write != 0)
    folded = tuple(LoopAxis(size, (read,)) for size, (read, write) in outer if write == 0)
    folding = Folding(
        kept, folded, width, task.fold, task.arg_compare.worst if task.arg_compare else 0
    )
    planner = plan_columns if across != 0 else plan_rows
    size, limit = width, _SHORT_VECTORS * plan.target.lanes
    if across != 0 or not varies(width) or varies(folded):
        size, limit = task.src.info.size, SMALL_ELEMENTS
    if not varies(size):
        _plan_stages(plan, task, folding, planner)
        return
    # What suits the largest sizes is slow for small ones, which get a step of their own.
    first = len(plan.steps)
    for is_small, own in plan.narrow_and_wide(size, limit):
        small = (
            folding._replace(width=own)
            if limit < SMALL_ELEMENTS
            else folding._replace(is_small=True)
        )
        _plan_stages(plan, task, small if is_small else folding, planner)
    if smallest(size) <= limit < largest(size) and len(plan.steps) == first + 2:
        plan.alternatives.add(first + 1)


def _plan_stages(
    plan: CpuPlan, task: Reduction, folding: Folding, planner: Callable[..., Tensor]
) -> None:
    if (partials := planner(plan, task, folding)) is not task.dst:
        plan_reduction(plan, task.of_partial_results(partials))


def _rows_to_join(plan: CpuPlan, task: Reduction, rows: int, width: int) -> int:
    """How many narrow rows to take as one, so that they fill their vectors best."""
    lanes = 2 * plan.target.vector_bytes // task.load.dtype.itemsize
    if task.arg_compare or varies(rows, width) or width >= _NARROW_VECTORS * lanes:
        return 1

    def steps(times: int, length: int) -> float:
        return times * (ceil_div(length, lanes) + _STEPS_OF_A_ROW)

    def cost(joined: int) -> float:
        rest = steps(joined, width) + _STEPS_OF_A_PASS if joined > 1 else 0
        return steps(rows // joined, joined * width) + rest

    best = min((n for n in range(1, 2 * lanes + 1) if rows % n == 0), key=cost)
    return best if _JOINING_MARGIN * cost(best) < cost(1) else 1


def _plan_joined(plan: CpuPlan, task: Reduction, dims: list[LoopAxis], joined: int) -> None:
    *outer, rows, row = dims
    src = task.src.viewed((*(dim.size for dim in outer), rows.size // joined, joined * row.size))
    axes = frozenset(n for n, dim in enumerate(dims) if dim.strides[1] == 0)
    planes = count([dim for dim in outer if dim.strides[1] != 0])
    partials = temporary(TensorInfo((planes, joined, row.size), task.load.dtype))
    as_is = trace(lambda partial: partial, partials.dtype)
    plan_reduction(plan, replace(task, src=src, dst=partials, axes=axes, finish=as_is))
    plan_reduction(plan, replace(task.of_partial_results(partials), axes=frozenset({1})))
