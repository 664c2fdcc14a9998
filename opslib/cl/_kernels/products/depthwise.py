"""Convolutions in groups of one, two or four channels."""

import numpy as np

from opslib._lowering.ir.tasks.products import Product
from opslib.cl._plan import ClPlan
from ..common.sliding import LANES_PER_ITEM, MAX_UNROLLED_TAPS, rows_per_item, sliding_layout
from .epilogue import epilogue_arguments


def _suits_depthwise_kernel(plan: ClPlan, task: Product) -> bool:
    """Whether the unrolled `depthwise.cl` applies. If not, the general `sliding.cl` runs."""
    filters, rows = task.dst.shape[-1], task.rows
    is_plain = (
        filters == task.src.shape[-1] and filters % LANES_PER_ITEM == 0 and rows.dilation == 1
    )
    is_small = max(rows.taps, rows.stride, task.columns.taps) <= MAX_UNROLLED_TAPS
    return (
        is_plain and is_small and task.src.strides is None and plan.specialises(task.dst.info.size)
    )


def has_narrow_groups(plan: ClPlan, task: Product) -> bool:
    """Whether a group would leave most of a GEMM's tile empty."""
    channels = task.src.shape[-1] // task.groups
    return task.groups > 1 and (
        channels == 1 or (channels in (2, 4) and _suits_depthwise_kernel(plan, task))
    )


def plan_narrow_groups(plan: ClPlan, task: Product) -> None:
    filters, run = task.dst.shape[-1], rows_per_item(plan, task)
    is_unrolled, mixed = _suits_depthwise_kernel(plan, task), task.src.shape[-1] // task.groups
    is_light = is_unrolled and mixed == 1 and task.src.dtype.itemsize < 4
    lanes = 8 if is_light and filters % 8 == 0 else LANES_PER_ITEM
    items, sizes = sliding_layout(task, lanes, run)
    padding = np.full(lanes, task.src_zero_point, task.src.dtype) if is_unrolled else None
    plan.step(
        "depthwise" if mixed == 1 else "narrow groups",
        "epilogue depthwise" if is_unrolled else "epilogue sliding",
        groups=plan.groups_for(items),
        **epilogue_arguments(task, sizes, src=task.src, weights=task.weights, padding=padding),
        LANES=lanes,
        RUN_FILTERS=lanes,
        MIXED=mixed,
        RUN=run,
    )
