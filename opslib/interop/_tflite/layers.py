"""TFLite's products, reductions and operators on images."""

from functools import partial
from typing import Any

from ... import ops
from ..._arrays import ceil_div
from .._forms import permute, reshape
from .._source import supported
from .._values import Value, apply, apply_all
from .call import Call, Converter
from .elementwise import dequantized


def _window(call: Call) -> dict[str, Any]:
    return {
        "stride": (call.option("StrideH"), call.option("StrideW")),
        "padding": "valid" if call.option("Padding") else "same",
        "activation": call.activation,
    }


def _weights_for(x: Value, weights: Value) -> Value:
    """Dynamic-range weights meet float inputs, which stay unquantized here."""
    return dequantized(weights) if x.dtype.kind == "f" and weights.dtype != x.dtype else weights


def _convolution(order: tuple[int, ...], call: Call) -> Value:
    x = call[0]
    weights = permute(_weights_for(x, call[1]), order)
    dilation = call.option("DilationHFactor"), call.option("DilationWFactor")
    op = ops.Conv2d(dilation=dilation, groups=x.shape[3] // weights.shape[3], **_window(call))
    return call.apply(op, x, weights=weights, bias=call.optional(2))


def _transposed_convolution(call: Call) -> Value:
    x, window, padding, extra = call[2], _window(call), [], []
    weights = _weights_for(x, call[1])
    for axis, step in enumerate(window["stride"], 1):
        wanted, taps = call.integers(0)[axis], weights.shape[axis]
        # The padding is that of the convolution from the output back to the input.
        inputs = ceil_div(wanted if window["padding"] == "same" else wanted - taps + 1, step)
        before = max(0, (inputs - 1) * step + taps - wanted) // 2
        after = (x.shape[axis] - 1) * step + taps - before - wanted
        padding.append((before, max(after, 0)))
        extra.append(max(-after, 0))
    window["padding"] = padding
    op = ops.ConvTranspose2d(**window, output_padding=extra)
    return call.apply(op, x, weights=weights, bias=call.optional(3))


def _fully_connected(call: Call) -> Value:
    supported("the weights format", call.option("WeightsFormat"), [0])
    x, weights = call[0], _weights_for(call[0], call[1])
    rows, bias = reshape(x, (-1, weights.shape[1])), call.optional(2)
    op = ops.FullyConnected(call.activation)
    result = call.apply(op, rows, weights=weights, bias=bias and reshape(bias, (-1,)))
    return reshape(result, (*x.shape[:-1], -1)) if call.option("KeepNumDims") else result


def _matrix_product(call: Call) -> Value:
    op = ops.MatMul(call.option("AdjX"), transpose_rhs=call.option("AdjY"))
    return call.apply(op, lhs=call[0], rhs=_weights_for(call[0], call[1]))


def _pool(kind: Any, call: Call) -> Value:
    size = call.option("FilterHeight"), call.option("FilterWidth")
    return call.apply(ops.Pool2d(kind, size=size, **_window(call)), call[0])


def _reduction(kind: Any, call: Call) -> Value:
    op = ops.Reduce(kind, axes=call.integers(1), keepdims=call.option("KeepDims"))
    return call.apply(op, call[0])


def _position(kind: Any, call: Call) -> Value:
    return apply(ops.Reduce(kind, axes=call.integers(1)), call[0])


def _resize(mode: Any, call: Call) -> Value:
    coordinates, nearest = "asymmetric", "floor"
    if call.option("AlignCorners"):
        coordinates, nearest = "align_corners", "round_prefer_ceil"
    elif call.option("HalfPixelCenters"):
        coordinates = "tf_half_pixel_for_nn" if mode == "nearest" else "half_pixel"
    settings: dict[str, Any] = {"mode": mode, "coordinates": coordinates, "nearest": nearest}
    return apply(ops.Resize(call.integers(1), **settings, convention="tflite"), call[0])


def _local_response(call: Call) -> Value:
    size = 2 * call.option("Radius") + 1
    alpha, beta, bias = map(call.option, ("Alpha", "Beta", "Bias"))
    return apply(ops.LocalResponseNorm(size, alpha=alpha * size, beta=beta, bias=bias), call[0])


def _running_sum(call: Call) -> Value:
    flags = {"exclusive": call.option("Exclusive"), "reverse": call.option("Reverse")}
    return apply(ops.CumSum(call.integer(1), **flags), call[0])


def _embedding(call: Call) -> Value:
    table = dequantized(call[1]) if call.outputs[0].dtype != call[1].dtype else call[1]
    return apply(ops.Gather(), table, indices=call[0])


def _detections(call: Call) -> list[Value]:
    options, (deltas, scores, anchors) = call.options, call.operands
    each, is_regular = options["max_classes_per_detection"], options.get("use_regular_nms")
    supported("max_classes_per_detection", each, range(1, options["num_classes"] + 1))
    op = ops.DetectionPostprocess(
        options["nms_iou_threshold"],
        score_threshold=options["nms_score_threshold"],
        limit=options["max_detections"],
        method="regular" if is_regular else "fast",
        class_limit=options.get("detections_per_class", 100),
        classes_per_box=each,
        weights=[options[f"{name}_scale"] for name in "yxhw"],
        has_background=scores.shape[2] > options["num_classes"],
    )
    boxes, box_scores, classes, count = apply_all(op, scores=scores, deltas=deltas, anchors=anchors)
    rows = [(0, 0), (0, options["max_detections"] * each - boxes.shape[1]), (0, 0)]
    padded = [apply(ops.Pad(rows[: x.ndim]), dequantized(x)) for x in (boxes, classes, box_scores)]
    return [*padded, count if is_regular else count / each]


CONVERTERS: dict[str, Converter] = {
    "ARG_MAX": partial(_position, "argmax"),
    "ARG_MIN": partial(_position, "argmin"),
    "AVERAGE_POOL_2D": partial(_pool, "avg"),
    "BATCH_MATMUL": _matrix_product,
    "CONV_2D": partial(_convolution, (0, 1, 2, 3)),
    "CUMSUM": _running_sum,
    "DEPTHWISE_CONV_2D": partial(_convolution, (3, 1, 2, 0)),
    "EMBEDDING_LOOKUP": _embedding,
    "FULLY_CONNECTED": _fully_connected,
    "L2_NORMALIZATION": lambda call: call.apply(ops.L2Normalize(), call[0]),
    "L2_POOL_2D": partial(_pool, "l2"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOG_SOFTMAX": lambda call: call.apply(ops.Softmax(log=True), call[0]),
    "MAX_POOL_2D": partial(_pool, "max"),
    "MEAN": partial(_reduction, "mean"),
    "RESIZE_BILINEAR": partial(_resize, "bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SOFTMAX": lambda call: call.apply(ops.Softmax(beta=call.option("Beta")), call[0]),
    "SUM": partial(_reduction, "sum"),
    "TFLite_Detection_PostProcess": _detections,
    "TOPK_V2": lambda call: apply_all(ops.TopK(call.integer(1)), src=call[0]),
    "TRANSPOSE_CONV": _transposed_convolution,
    **{f"REDUCE_{x.upper()}": partial(_reduction, x) for x in ("all", "any", "max", "min", "prod")},
}
