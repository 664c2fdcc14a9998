"""TFLite's reductions, normalizations and operators on images."""

from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import BOOL, FLOAT32, INT16, INT32, INT64, UINT8
from opslib._errors import ModelError
from opslib.ops.resampling import MAX_SIDE
from .._ir.forms import cast, compare
from .._ir.values import Value, apply, apply_all, constant
from .._source import supported
from .call import Call, Converter
from .quantization import dequantized
from .tables import CustomOptions


def window(call: Call) -> dict[str, Any]:
    return {
        "stride": (call.options["stride_h"], call.options["stride_w"]),
        "padding": call.choice("padding", ("same", "valid")),
        "activation": call.activation,
    }


def _pool(kind: Any, call: Call) -> Value:
    size = call.options["filter_height"], call.options["filter_width"]
    return call.on_codes(ops.Pool2d(kind, size=size, **window(call)))


def _reduction(kind: Any, call: Call) -> Value:
    x, axes = call[0], call.integers(1)
    # A scalar is its own result, whatever the axes.
    reduce = partial(ops.Reduce, axes=axes if x.ndim else [], keepdims=call.options["keep_dims"])
    if x.dtype.kind not in "iu" or x.info.quantization or kind not in ("mean", "sum", "prod"):
        return call.apply(reduce(kind), x)
    if kind == "mean":
        return _integer_mean(x, reduce("sum"))
    return cast(apply(reduce(kind), x if x.dtype == INT32 else cast(x, INT64)), x.dtype)


def _integer_mean(x: Value, add_up: ops.Reduce) -> Value:
    """Rounded toward zero, as C divides."""
    wide = cast(x, INT64)
    total = apply(add_up, wide)
    count = max(x.info.size // max(total.info.size, 1), 1)
    if x.dtype.itemsize < 8:
        return cast(total.combined("trunc_div", count), x.dtype)
    # The total could overflow where the mean does not, so each term is divided first.
    whole, rest = (apply(add_up, wide.combined(kind, count)) for kind in ("trunc_div", "fmod"))
    floor, is_inexact = whole + rest / count, compare("not_equal", rest.combined("mod", count), 0)
    return floor + cast(compare("less", floor, 0).combined("and", is_inexact), INT64)


def _position(kind: Any, call: Call) -> Value:
    x, dtype = call[0], call.outputs[0].dtype
    call.require_type("output_type", dtype)
    supported("the output type", dtype.name, ("int32", "int64"))
    op = ops.Reduce(kind, axes=call.integer(1))
    return cast(apply(op, cast(x, UINT8) if x.dtype == BOOL else x), dtype)


def _top_k(call: Call) -> list[Value]:
    values, indices = apply_all(ops.TopK(call.integer(1)), src=call[0])
    dtype = call.outputs[-1].dtype
    supported("the type of the indices", dtype.name, ("int16", "int32", "int64"))
    return [values, cast(indices, dtype)]


def _softmax(call: Call) -> Value:
    x, beta = call[0], call.options["beta"]
    if beta > 0 and x.dtype != INT16:
        return call.apply(ops.Softmax(beta=beta), x)
    real = dequantized(x)
    result = apply(ops.Softmax(beta=abs(beta) or 1), real if beta > 0 else real * np.sign(beta))
    return call.apply(ops.Quantize(), result) if x.info.quantization else cast(result, x.dtype)


def _nearest_from_centers(x: Value, size: list[int]) -> Value:
    """With the corners aligned as well, which is none of the grids of `ops.Resize`."""
    for axis, count in enumerate(size, 1):
        supported("the size", count, range(1, MAX_SIDE + 1))
        cells = x.shape[axis]
        ratio = np.float32(cells - 1) / (count - 1) if count > 1 else np.float32(cells)
        positions = (np.arange(count, dtype=FLOAT32) + 0.5) * ratio
        nearest = np.minimum(np.floor(positions.astype(float) + 0.5), cells - 1)
        x = apply(ops.Gather(axis), x, indices=constant(nearest, INT32))
    return x


def _resize(mode: Any, call: Call) -> Value:
    size, aligns, centers = (
        call.integers(1, 2),
        call.options["align_corners"],
        call.options["half_pixel_centers"],
    )
    coordinates, nearest = "asymmetric", "floor"
    if aligns and centers and mode == "nearest":
        return _nearest_from_centers(call.ranked(0, 4), size)
    if aligns and centers:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    if aligns:
        coordinates, nearest = "align_corners", "round_prefer_ceil"
    elif centers:
        coordinates = "tf_half_pixel_for_nn" if mode == "nearest" else "half_pixel"
    settings: dict[str, Any] = {"mode": mode, "coordinates": coordinates, "nearest": nearest}
    op = ops.Resize(size, **settings, convention="tflite")
    return apply(op, call[0]) if call[0].info.quantization else call.on_codes(op)


def _local_response(call: Call) -> Value:
    size = 2 * call.options["radius"] + 1
    alpha, beta, bias = (call.options[name] for name in ("alpha", "beta", "bias"))
    return apply(ops.LocalResponseNorm(size, alpha=alpha * size, beta=beta, bias=bias), call[0])


def _running_sum(call: Call) -> Value:
    flags = {"exclusive": call.options["exclusive"], "reverse": call.options["reverse"]}
    return apply(ops.CumSum(call.integer(1), **flags), call[0])


def _detections(call: Call) -> list[Value]:
    options, deltas, scores, anchors = call.options, call[0], call.ranked(1, 3), call[2]
    assert isinstance(options, CustomOptions)
    limit, each, class_count = map(
        options.count, ("max_detections", "max_classes_per_detection", "num_classes")
    )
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


CONVERTERS: dict[str, Converter] = {
    "ARG_MAX": partial(_position, "argmax"),
    "ARG_MIN": partial(_position, "argmin"),
    "AVERAGE_POOL_2D": partial(_pool, "avg"),
    "CUMSUM": _running_sum,
    "L2_NORMALIZATION": lambda call: call.apply(ops.L2Normalize(), call[0]),
    "L2_POOL_2D": partial(_pool, "l2"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOG_SOFTMAX": lambda call: call.apply(ops.Softmax(log=True), call[0]),
    "MAX_POOL_2D": partial(_pool, "max"),
    "MEAN": partial(_reduction, "mean"),
    "RESIZE_BILINEAR": partial(_resize, "bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SOFTMAX": _softmax,
    "SUM": partial(_reduction, "sum"),
    "TFLite_Detection_PostProcess": _detections,
    "TOPK_V2": _top_k,
    **{f"REDUCE_{x.upper()}": partial(_reduction, x) for x in ("all", "any", "max", "min", "prod")},
}
