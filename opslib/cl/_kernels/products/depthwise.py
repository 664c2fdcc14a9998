"""Convolutions in groups of one, two or four channels."""

import numpy as np

from opslib._lowering.ir.tasks.products import Product
from opslib.cl._plan import ClPlan
from ..common.sliding import LANES_AN_ITEM, MAX_UNROLLED_TAPS, rows_a_run, sliding_layout
from .epilogue import epilogue_arguments


def _suits_columns(plan: ClPlan, task: Product) -> bool:
    filters, rows = task.dst.shape[-1], task.rows
    is_plain = filters == task.src.shape[-1] and filters % LANES_AN_ITEM == 0 and rows.dilation == 1
    is_small = max(rows.taps, rows.stride, task.columns.taps) <= MAX_UNROLLED_TAPS
    return is_plain and is_small and plan.specialises(task.dst.info.size)


def has_narrow_groups(plan: ClPlan, task: Product) -> bool:
    """Whether a group would leave most of a GEMM's tile empty."""
    channels = task.src.shape[-1] // task.groups
    return task.groups > 1 and (
        channels == 1 or (channels in (2, 4) and _suits_columns(plan, task))
    )


def plan_narrow_groups(plan: ClPlan, task: Product) -> None:
    filters, run = task.dst.shape[-1], rows_a_run(plan, task)
    in_columns, mixed = _suits_columns(plan, task), task.src.shape[-1] // task.groups
    is_light = in_columns and mixed == 1 and task.src.dtype.itemsize < 4
    lanes = 8 if is_light and filters % 8 == 0 else LANES_AN_ITEM
    items, sizes = sliding_layout(task, lanes, run)
    padding = np.full(lanes, task.src_zero_point, task.src.dtype) if in_columns else None
    plan.step(
        "depthwise" if mixed == 1 else "narrow groups",
        "epilogue depthwise" if in_columns else "epilogue sliding",
        groups=plan.groups_for(items),
        **epilogue_arguments(task, sizes, src=task.src, weights=task.weights, padding=padding),
        LANES=lanes,
        RUN_FILTERS=lanes,
        MIXED=mixed,
        RUN=run,
    )
