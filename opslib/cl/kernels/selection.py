"""Ranking, gathering and non-maximum suppression."""

from ..._arrays import ceil_div
from ..._lowering.box_tasks import Gather, Ranking, Suppression
from ..._lowering.formula import setting, trace
from ..._lowering.plan import BoundsCheck, Written, temporary
from ..._lowering.strides import count
from ..._tensor_info import FLOAT32, INT32, UINT64, TensorInfo
from .._step import ClPlan

_WAYS = 16


def plan_ranking(plan: ClPlan, task: Ranking) -> None:
    src, (rows, width), run = task.src, task.src.shape, 1
    wanted = task.dst.shape[1]
    while src is not task.dst:
        is_last = run * _WAYS >= width
        dst = task.dst if is_last else temporary(TensorInfo((rows, width), UINT64))
        plan.step(
            "ranking",
            "box_common ranking",
            groups=plan.groups_for(rows * width),
            tensors={"src": src, "dst": Written(dst)},
            formulas={"load": task.load if run == 1 else None},
            sizes={"ITEMS": rows * width, "WIDTH": width, "RUN": run, "WANTED": wanted},
            WAYS=_WAYS,
            IS_LAST=int(is_last),
            SIZE_WIDTH=0,
        )
        src, run = dst, run * _WAYS


def plan_bounds_check(plan: ClPlan, task: BoundsCheck) -> None:
    """The host decides it, from a copy that it takes right after the step that writes ``src``."""
    assert task.src.buffer in plan.steps[-1].writes
    plan.checks[len(plan.steps) - 1] = task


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
        "box_common suppression",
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
        sizes=sizes | {"LIMIT": min(task.class_limit, rows)},
        IS_SOFT=int(task.is_soft),
        SIZE_WIDTH=task.image_sizes.shape[1] if task.image_sizes else 0,
    )
    outputs = zip(("rois", "roi_scores", "labels", "indices", "counts"), task.dst, strict=True)
    plan.step(
        "detections",
        "box_common detections",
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
            "LIMIT": min(task.limit, rows * classes),
            "IMAGES": images,
            "CAPACITY": task.dst.scores.info.size,
        },
        IS_PACKED=int(task.is_packed),
        SIZE_WIDTH=0,
    )
