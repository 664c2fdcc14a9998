"""TFLite's custom operator that turns an SSD's outputs into detections."""

from opslib import ops
from opslib._core.tensor_info import FLOAT32
from .._ir.forms import cast
from .._ir.values import Value, apply, apply_all
from .._source import supported
from .call import Call, Converter
from .tables import CustomOptions


def _detections(call: Call) -> list[Value]:
    options, deltas, scores, anchors = call.options, call[0], call.ranked(1, 3), call[2]
    assert isinstance(options, CustomOptions)
    limit, each = options.count("max_detections"), options.count("max_classes_per_detection")
    class_count = options.count("num_classes")
    is_regular = options.get("use_regular_nms", False)
    supported("num_classes", class_count, (scores.shape[2] - 1, scores.shape[2]))
    supported("max_classes_per_detection", each, range(1, class_count + 1))
    op = ops.DetectionPostprocess(
        options["nms_iou_threshold"],
        score_threshold=options["nms_score_threshold"],
        limit=limit,
        method="regular" if is_regular else "fast",
        class_limit=options.count("detections_per_class", 100),
        classes_per_box=each,
        weights=[options[f"{name}_scale"] for name in "yxhw"],
        has_background=scores.shape[2] > class_count,
    )
    boxes, box_scores, classes, count = apply_all(op, scores=scores, deltas=deltas, anchors=anchors)
    rows = [(0, 0), (0, limit * each - boxes.shape[1]), (0, 0)]
    padded = [
        apply(ops.Pad(rows[: x.ndim]), cast(x, FLOAT32)) for x in (boxes, classes, box_scores)
    ]
    return [*padded, cast(count if is_regular else count / each, FLOAT32)]


CONVERTERS: dict[str, Converter] = {"TFLite_Detection_PostProcess": _detections}
