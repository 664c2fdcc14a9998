"""Pooling and depthwise convolution."""

import numpy as np

from ..._arrays import ceil_div
from ..._lowering.folds import combining, identity
from ..._lowering.formula import literal, trace
from ..._lowering.plan import Written
from ..._lowering.pooling import HEADROOM, global_average, is_global_average, may_overflow
from ..._lowering.tasks import Pool, Product
from ..._tensor_info import FLOAT64
from ...ops._sliding import Axis
from .._formulas import c_literal
from .._step import ClPlan, Size
from .epilogue import epilogue_arguments

_LANES = 4
_MAX_UNROLLED_TAPS = 7


def window_sizes(rows: Axis, columns: Axis) -> dict[str, Size]:
    sizes: dict[str, Size] = {"HEIGHT": rows.size, "WIDTH": columns.size}
    for direction, axis in (("DOWN", rows), ("ACROSS", columns)):
        for field in ("outputs", "taps", "stride", "dilation", "before"):
            sizes[f"{field.upper()}_{direction}"] = getattr(axis, field)
    return sizes | {"IS_PADDED": int(rows.leaves_input or columns.leaves_input)}


def _layout(task: Pool | Product, lanes: int, run: int) -> tuple[int, dict[str, Size]]:
    """The work-items, and the sizes."""
    images, height, width, filters = task.dst.shape
    items = images * ceil_div(height, run) * width * ceil_div(filters, lanes)
    return items, window_sizes(task.rows, task.columns) | {
        "ITEMS": items,
        "CHANNELS": task.src.shape[-1],
        "FILTERS": filters,
        "PITCH": task.pitch or filters,
    }


def _rows_a_run(plan: ClPlan, task: Pool | Product) -> int:
    """Windows one below the other share most of their rows, if there is work to spare for that."""
    plenty = task.dst.info.size >= 2**13 * plan.device.compute_units
    if not plenty or not plan.specialises(task.dst.info.size):
        return 1
    return 4 if task.rows.stride == 1 else 2


def _suits_columns(plan: ClPlan, task: Product) -> bool:
    filters, rows = task.dst.shape[-1], task.rows
    is_plain = filters == task.src.shape[-1] and filters % _LANES == 0 and rows.dilation == 1
    is_small = max(rows.taps, rows.stride, task.columns.taps) <= _MAX_UNROLLED_TAPS
    return is_plain and is_small and plan.specialises(task.dst.info.size)


def has_narrow_groups(plan: ClPlan, task: Product) -> bool:
    """Whether a group would leave most of a GEMM's tile empty."""
    channels = task.src.shape[-1] // task.groups
    return task.groups > 1 and (
        channels == 1 or (channels in (2, 4) and _suits_columns(plan, task))
    )


def plan_narrow_groups(plan: ClPlan, task: Product) -> None:
    filters, run = task.dst.shape[-1], _rows_a_run(plan, task)
    in_columns, mixed = _suits_columns(plan, task), task.src.shape[-1] // task.groups
    is_light = in_columns and mixed == 1 and task.src.dtype.itemsize < 4
    lanes = 8 if is_light and filters % 8 == 0 else _LANES
    items, sizes = _layout(task, lanes, run)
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


def plan_pool(plan: ClPlan, task: Pool) -> None:
    if is_global_average(task):
        plan.add(global_average(task, FLOAT64))
        return
    axes, counted = (task.rows, task.columns), []
    for axis in axes:
        counted += [-axis.before, axis.size + axis.after] if task.count_padding else [0, axis.size]
    total = task.load.dtype
    is_mostly_padding = any(axis.taps > max(axis.size, _MAX_UNROLLED_TAPS) for axis in axes)
    run = 1 if is_mostly_padding else _rows_a_run(plan, task)
    items, sizes = _layout(task, _LANES, run)
    headroom = trace(lambda: literal(HEADROOM, total)) if may_overflow(task) else None
    plan.step(
        f"sliding {task.fold}",
        "sliding",
        groups=plan.groups_for(items),
        sizes=sizes | {"COUNTED": counted},
        LANES=_LANES,
        IS_MOSTLY_PADDING=int(is_mostly_padding),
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
