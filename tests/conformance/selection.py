"""NNAPI's operations that select: by index, by rank, by region and by score."""

from opslib.ops.detection import DetectionPostprocess, RoiPool
from opslib.ops.indexing import Gather, TopK
from .detection import rois_of, run, scalars_of, tensor_of
from .operands import info_of


def _gather(backend, case):
    src, axis, indices = case["inputs"]
    tensors = {"src": tensor_of(src), "indices": tensor_of(indices)}
    return [run(backend, Gather(*scalars_of([axis])), tensors)]


def _top_k(backend, case):
    src, k = case["inputs"]
    return run(backend, TopK(*scalars_of([k])), {"src": tensor_of(src)})


def _roi_pooling(backend, case):
    src, boxes, batch_index, *settings = case["inputs"]
    height, width, ratio_h, ratio_w, nchw = scalars_of(settings)
    op = RoiPool(
        (height, width), spatial_scale=(1 / ratio_h, 1 / ratio_w), layout="nchw" if nchw else "nhwc"
    )
    tensors = {"src": tensor_of(src), "rois": rois_of(boxes, batch_index)}
    return [run(backend, op, tensors, dst=info_of(case["outputs"][0]))]


def _detection_postprocessing(backend, case):
    settings = {operand["name"]: operand["values"][0] for operand in case["inputs"][3:]}
    op = DetectionPostprocess(
        settings["iou_threshold"],
        score_threshold=settings["score_threshold"],
        limit=settings["max_detections"],
        method="regular" if settings["use_regular_nms"] else "fast",
        class_limit=settings["max_detections_per_class"],
        classes_per_box=settings["max_classes_per_detection"],
        weights=[settings[f"scale_{axis}"] for axis in "yxhw"],
        first_label=int(settings["background_in_labels"]),
        convention="nnapi",
    )
    tensors = {operand["name"]: tensor_of(operand) for operand in case["inputs"][:3]}
    boxes, scores, classes, count = run(backend, op, tensors)
    return [scores, boxes, classes, count]


NNAPI = {
    "DETECTION_POSTPROCESSING": _detection_postprocessing,
    "GATHER": _gather,
    "ROI_POOLING": _roi_pooling,
    "TOPK_V2": _top_k,
}
