"""ONNX's softmax and normalization operators."""

import math
from collections.abc import Callable
from functools import partial

from opslib import ops
from opslib._core.tensor_info import FLOAT32
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import activate, axis_in, cast, reshape, widened
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, in_float32, require_broadcast
from ._reductions import reduced


def _along_axis(function: Callable[[Value, int], Value], call: Call) -> Value:
    """Applies ``function`` along the axis. Before opset 13, later axes were merged into it."""
    x, axis = call[0], axis_in(call.get("axis"), call[0].ndim)
    if call.opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return reshape(function(reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), -1), x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    on, off = constant(1, x.dtype), constant(0, x.dtype)
    return forms.one_hot(reduced("argmax", x, axis, False), x.shape[axis], on, off, axis)


def _batch_norm(call: Call) -> Value:
    if call.get("training_mode") or not call.get("spatial", 1):
        raise ModelError("training mode and spatial=0 are not supported")
    call.ignore("momentum")
    x, *vectors = call.operands
    slots = zip(("scale", "bias", "mean", "variance"), vectors, strict=True)
    op = ops.BatchNorm(call.get("epsilon", 1e-5), layout="nchw")
    images = x if x.ndim > 1 else reshape(x, (-1, 1))
    return reshape(apply(op, images, **{slot: cast(v, FLOAT32) for slot, v in slots}), x.shape)


def _group_norm(call: Call) -> Value:
    x, groups = call.ranked(0, 2), call.get("num_groups")
    op = partial(ops.GroupNorm, groups, epsilon=call.get("epsilon"))
    scale, bias = call[1], call[2]
    # Opset 18 has a scale and a bias for each group, not for each channel.
    if groups and scale.shape == bias.shape == (groups,):
        scale, bias = (forms.repeated(v, x.shape[1] // groups) for v in (scale, bias))
    if x.ndim != 4:
        return apply(op(layout="nchw"), x, scale=scale, bias=bias)
    return forms.through_nhwc(partial(apply, op(), scale=scale, bias=bias), x)


def layer_norm(center: bool, call: Call) -> list[Value]:
    x, scale, bias = call[0], call[1], call.optional(2)
    axis, epsilon = axis_in(call.get("axis"), x.ndim), call.get("epsilon")
    op = ops.LayerNorm(axis, epsilon=epsilon, center=center)
    weights = [*filter(None, (scale, bias))]
    for v in weights:
        require_broadcast(v, x.shape)
    if any(v.ndim > x.ndim - axis or v.dtype != x.dtype for v in weights):
        scaled = apply(op, widened(x)) * widened(scale)
        result = cast(scaled + widened(bias) if bias else scaled, scale.dtype)
    else:
        result = apply(op, x, scale=scale, bias=bias)
    if not center or not any(call.outputs[1:]):
        return [result]
    mean = reduced("mean", widened(x), range(axis, x.ndim))
    variance = reduced("mean", activate("square", widened(x) - mean), range(axis, x.ndim))
    return [result, mean, activate("rsqrt", variance + epsilon)]


def _l1_normalization(call: Call) -> Value:
    norm = reduced("sum", activate("abs", call[0]), call.get("axis"))
    return forms.select(forms.compare("not_equal", norm, 0), call[0] / norm, 0)


def _lp_normalization(call: Call) -> Value:
    if call.choice("p", (2, 1)) == 1:
        return in_float32(_l1_normalization, call)
    return apply(ops.L2Normalize(call.get("axis"), epsilon=0), call[0])


def _local_response(call: Call) -> Value:
    settings = {name: call.get(name) for name in ("alpha", "beta", "bias")}
    op = ops.LocalResponseNorm(call.get("size"), **settings)
    return forms.through_nhwc(partial(apply, op), call[0])


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "Hardmax": partial(_along_axis, _hardmax),
    "InstanceNormalization": _group_norm,
    "LRN": _local_response,
    "LayerNormalization": partial(layer_norm, True),
    "LogSoftmax": partial(_along_axis, lambda x, axis: apply(ops.Softmax(axis, log=True), x)),
    "LpNormalization": _lp_normalization,
    "RMSNormalization": partial(layer_norm, False),
    "Softmax": partial(_along_axis, lambda x, axis: apply(ops.Softmax(axis), x)),
}
