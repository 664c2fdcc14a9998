"""Ranking, gathering and non-maximum suppression."""

from ..._lowering.box_tasks import Gather, Ranking, Suppression
from ..._lowering.formula import setting, trace
from ..._lowering.plan import Written, temporary
from ..._tensor_info import FLOAT32, INT32, UINT64, TensorInfo
from .._step import ClPlan

_WAYS = 16


def plan_ranking(plan: ClPlan, task: Ranking) -> None:
    src, (rows, width), run = task.src, task.src.shape, 1
    while src is not task.dst:
        is_last = run * _WAYS >= width
        dst = task.dst if is_last else temporary(TensorInfo((rows, width), UINT64))
        plan.step(
            "ranking",
            "box_common ranking",
            groups=plan.groups_for(rows * width),
            tensors={"src": src, "dst": Written(dst)},
            formulas={"load": task.load if run == 1 else None},
            sizes={"ITEMS": rows * width, "WIDTH": width, "RUN": run, "KEPT": dst.shape[1]},
            WAYS=_WAYS,
            IS_LAST=int(is_last),
            SIZE_WIDTH=0,
        )
        src, run = dst, run * _WAYS


def plan_gather(plan: ClPlan, task: Gather) -> None:
    sets, rows, width = task.src.shape
    plan.step(
        "gather",
        "gather",
        groups=plan.groups_for(task.dst.info.size),
        tensors={"src": task.src, "positions": task.positions, "dst": Written(task.dst)},
        sizes={
            "ITEMS": task.dst.info.size,
            "WIDTH": width,
            "ROWS_A_SET": task.positions.shape[1],
            "SET_STRIDE": rows if sets > 1 else 0,
        },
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
        "LIMIT": min(task.limit, rows * classes),
    }
    threshold = setting(task.score_threshold, FLOAT32)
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
            "exceeds": trace(lambda score: score > threshold, FLOAT32),
            "admits": task.admits,
            "rival": task.rival,
        },
        sizes=sizes,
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
        sizes=sizes | {"IMAGES": images, "CAPACITY": task.dst.rois.shape[0]},
        SIZE_WIDTH=0,
    )
