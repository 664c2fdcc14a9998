"""The kernels of boxes, suppression, proposals and regions of interest."""

from typing import Any

from opslib._core.arrays import ceil_div
from opslib._core.sizes import size_min
from opslib._core.tensor_info import FLOAT32, INT32, TensorInfo
from opslib._lowering.ir.formulas.folds import combining, identity
from opslib._lowering.ir.formulas.tracing import Formula, setting, trace
from opslib._lowering.ir.tasks.detection import BoxDecoding, RoiPooling, RoiSampling, Suppression
from opslib._lowering.ir.tensors import Written, temporary
from opslib.cl._formulas import c_literal
from opslib.cl._plan import ClPlan, kernel_for


@kernel_for(Suppression)
def plan_suppression(plan: ClPlan, task: Suppression) -> None:
    rows, images, classes = task.scores.shape[0], task.dst.counts.shape[0], len(task.classes)
    # A class of an image lists what it selects in its own part of a row of these.
    kept = {
        "kept_rows": temporary(TensorInfo((classes, rows), INT32)),
        "kept_scores": temporary(TensorInfo((classes, rows), FLOAT32)),
        "kept_counts": temporary(TensorInfo((images, classes), INT32)),
    }
    inputs = {"boxes": task.boxes, "batch_splits": task.batch_splits}
    sizes = {
        "ROWS": rows,
        "CLASSES": classes,
        "ALL_CLASSES": task.classes.stop,
        "ROW_STRIDE": task.box_strides[0],
        "CLASS_STRIDE": task.box_strides[1],
    }
    plan.step(
        "suppression",
        "sort_keys boxes suppression",
        groups=images * classes,
        tensors={
            **inputs,
            "scores": task.scores,
            "image_sizes": task.image_sizes,
            "live": Written(temporary(TensorInfo((classes, rows), FLOAT32))),
            **{name: Written(tensor) for name, tensor in kept.items()},
        },
        formulas={
            "load_score": task.load_score,
            "load_coordinate": task.load_coordinate,
            "is_eligible": task.is_eligible,
            "admits": task.admits,
            "rival": task.rival,
        },
        sizes=sizes | {"LIMIT": size_min(task.class_limit, rows)},
        IS_SOFT=int(task.is_soft),
        SIZE_WIDTH=task.image_sizes.shape[1] if task.image_sizes else 0,
    )
    outputs = zip(("rois", "roi_scores", "labels", "indices", "counts"), task.dst, strict=True)
    plan.step(
        "detections",
        "sort_keys boxes detections",
        groups=images,
        tensors={**inputs, **kept, **{name: Written(tensor) for name, tensor in outputs}},
        formulas={
            "load_coordinate": task.load_coordinate,
            "store_coordinate": task.store_coordinate,
            "store_score": task.store_score,
            "store_image": task.store_image,
        },
        sizes={
            **sizes,
            "LIMIT": size_min(task.limit, rows * classes),
            "IMAGES": images,
            "CAPACITY": task.dst.scores.info.size,
        },
        IS_PACKED=int(task.is_packed),
        SIZE_WIDTH=0,
    )


@kernel_for(BoxDecoding)
def plan_box_decoding(plan: ClPlan, task: BoxDecoding) -> None:
    items = task.dst.info.size
    plan.step(
        "box decoding",
        "boxes box_decoding",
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


@kernel_for(RoiSampling)
def plan_roi_sampling(plan: ClPlan, task: RoiSampling) -> None:
    _plan_bins(plan, "roi_sampling", task, {})


@kernel_for(RoiPooling)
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
