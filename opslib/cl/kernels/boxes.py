"""Box decoding and RoiAlign."""

from ..._arrays import ceil_div
from ..._lowering.box_tasks import BoxDecoding, RoiSampling
from ..._lowering.plan import Written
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
    _, height, width, channels = task.src.shape
    rois, bins_down, bins_across, _ = task.dst.shape
    items = rois * bins_down * bins_across * ceil_div(channels, 4)
    formulas = {"image_of": task.image, "load": task.load, "finish": task.finish}
    for axis, bins in (("rows", task.rows), ("columns", task.columns)):
        formulas |= {f"{axis}_{part}": formula for part, formula in bins._asdict().items()}
    plan.step(
        "roi sampling",
        "roi_sampling",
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
    )
