"""Box decoding, RoiAlign and RoiPool."""

from typing import Any

from ..._arrays import ceil_div
from ..._lowering.box_tasks import BoxDecoding, RoiPooling, RoiSampling
from ..._lowering.folds import combining, identity
from ..._lowering.formula import Formula, setting, trace
from ..._lowering.plan import Written
from .._formulas import c_literal
from .._step import ClPlan


def plan_box_decoding(plan: ClPlan, task: BoxDecoding) -> None:
    items = task.dst.info.size
    plan.step(
        "box decoding",
        "box_common box_decoding",
        groups=plan.groups_for(items),
        tensors={
            "boxes": task.boxes,
            "deltas": task.deltas,
            "image_sizes": task.image_sizes,
            "dst": Written(task.dst),
        },
        formulas={"image_of": task.image, "decode": task.decode},
        sizes={"ITEMS": items, "CLASSES": task.dst.shape[1], "BOX_WIDTH": task.boxes.shape[1]},
        SIZE_WIDTH=task.image_sizes.shape[1] if task.image_sizes else 0,
    )


def plan_roi_sampling(plan: ClPlan, task: RoiSampling) -> None:
    _plan_bins(plan, "roi_sampling", task, {})


def plan_roi_pooling(plan: ClPlan, task: RoiPooling) -> None:
    dtype = task.load.dtype
    formulas = {"larger": combining("max", dtype), "zero": trace(lambda: setting(task.zero, dtype))}
    _plan_bins(plan, "roi_pooling", task, formulas, LOWEST=c_literal(identity("max", dtype), dtype))


def _plan_bins(
    plan: ClPlan,
    file: str,
    task: RoiSampling | RoiPooling,
    formulas: dict[str, Formula],
    **defines: Any,
) -> None:
    """A work-item does four channels of one bin."""
    _, height, width, channels = task.src.shape
    rois, bins_down, bins_across, _ = task.dst.shape
    items = rois * bins_down * bins_across * ceil_div(channels, 4)
    formulas = formulas | {"image_of": task.image, "load": task.load, "finish": task.finish}
    for axis, bins in (("rows", task.rows), ("columns", task.columns)):
        formulas |= {f"{axis}_{part}": formula for part, formula in bins._asdict().items()}
    plan.step(
        file.replace("_", " "),
        file,
        groups=plan.groups_for(items),
        tensors={"src": task.src, "rois": task.rois, "dst": Written(task.dst)},
        formulas=formulas,
        sizes={
            "ITEMS": items,
            "HEIGHT": height,
            "WIDTH": width,
            "CHANNELS": channels,
            "BINS_DOWN": bins_down,
            "BINS_ACROSS": bins_across,
        },
        **defines,
    )
