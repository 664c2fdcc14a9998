"""Pooling and depthwise convolution."""

from typing import Any

from ..._arrays import ceil_div
from ..._lowering.folds import combining, identity
from ..._lowering.plan import Written
from ..._lowering.tasks import Pool, Product
from ...ops._sliding import Axis
from .._formulas import c_literal
from .._step import ClPlan, Size

_LANES = 4


def window_sizes(rows: Axis, columns: Axis) -> dict[str, Size]:
    sizes: dict[str, Size] = {"HEIGHT": rows.size, "WIDTH": columns.size}
    for direction, axis in (("DOWN", rows), ("ACROSS", columns)):
        for field in ("outputs", "taps", "stride", "dilation", "before"):
            sizes[f"{field.upper()}_{direction}"] = getattr(axis, field)
    return sizes | {"IS_PADDED": int(rows.leaves_input or columns.leaves_input)}


def _plan_sliding(
    plan: ClPlan, label: str, files: str, task: Pool | Product, sizes: dict[str, Size], **rest: Any
) -> None:
    images, height, width, filters = task.dst.shape
    # Windows one below the other share most of their rows, if there is work to spare for that.
    plenty = task.dst.info.size >= 2**14 * plan.device.compute_units
    run = 4 if plan.specialises(task.dst.info.size) and plenty and task.rows.stride == 1 else 1
    items = images * ceil_div(height, run) * width * ceil_div(filters, _LANES)
    sizes |= {"ITEMS": items, "CHANNELS": task.src.shape[-1], "FILTERS": filters}
    sizes |= window_sizes(task.rows, task.columns) | {"PITCH": task.pitch or filters}
    plan.step(
        label, files, groups=plan.groups_for(items), sizes=sizes, LANES=_LANES, RUN=run, **rest
    )


def plan_depthwise(plan: ClPlan, task: Product, operands: dict[str, Any]) -> None:
    _plan_sliding(plan, "depthwise", "epilogue sliding", task, {}, **operands)


def plan_pool(plan: ClPlan, task: Pool) -> None:
    counted = []
    for axis in (task.rows, task.columns):
        counted += [-axis.before, axis.size + axis.after] if task.count_padding else [0, axis.size]
    total = task.load.dtype
    _plan_sliding(
        plan,
        f"sliding {task.fold}",
        "sliding",
        task,
        {"COUNTED": counted},
        tensors={"src": task.src, "dst": Written(task.dst)},
        formulas={"load": task.load, "combine": combining(task.fold, total), "finish": task.finish},
        IDENTITY=c_literal(identity(task.fold, total), total),
    )
