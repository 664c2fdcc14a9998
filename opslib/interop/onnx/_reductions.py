"""ONNX's reductions, selections and normalizations."""

import math
from functools import partial
from typing import Any

from opslib import ops
from opslib._core.arguments import FLOAT32_MAX
from opslib._core.tensor_info import BOOL, FLOAT32, INT64
from opslib._errors import ModelError
from opslib._lowering.ir.formulas.folds import identity
from .._ir import forms
from .._ir.forms import activate, axis_in, cast, reshape
from .._ir.values import Value, apply, apply_all, constant
from . import _integers
from ._call import Call, Converter, in_float32, require_broadcast, widened


def _reduced(kind: Any, x: Value, axes: Any, keepdims: Any = True) -> Value:
    if kind in ("max", "min") and not x.info.size:
        shape = _reduced("sum", cast(x, FLOAT32), axes, keepdims).shape
        nothing = kind == "min" if x.dtype == BOOL else identity(kind, x.dtype)
        return forms.filled(shape, constant(nothing, x.dtype))
    if kind == "sum_squares" and x.dtype == INT64:
        kind, x = "sum", x * x
    return apply(ops.Reduce(kind, axes=axes, keepdims=keepdims), x)


def _axes(call: Call) -> list[int] | None:
    keeps_all = call.flag("noop_with_empty_axes")
    return call.setting(1, "axes") or ([] if keeps_all else None)


def _fold(call: Call, kind: str, x: Value) -> Value:
    return _reduced(kind, x, _axes(call), call.flag("keepdims"))


def _reduction(kind: str, call: Call) -> Value:
    return _fold(call, kind, call[0])


def _mean(call: Call) -> Value:
    x, fold = call[0], partial(_fold, call)
    return fold("mean", x) if x.dtype.kind == "f" else _integers.mean(x, fold)


def _norm(call: Call) -> Value:
    x, fold = call[0], partial(_fold, call)
    return (
        activate("sqrt", fold("sum_squares", x)) if x.dtype.kind == "f" else _integers.norm(x, fold)
    )


def _log_sum(call: Call) -> Value:
    x, fold = call[0], partial(_fold, call)
    return activate("log", fold("sum", x)) if x.dtype.kind == "f" else _integers.log_sum(x, fold)


def _log_sum_exp(call: Call) -> Value:
    x, fold = call[0], partial(_fold, call)
    peak = _reduced("max", x, _axes(call))
    if x.dtype.kind != "f":
        return _integers.log_sum_exp(x, peak, fold)
    # An infinite peak is not subtracted, or it would turn into NaN.
    peak = activate("clamp", peak, min=-FLOAT32_MAX, max=FLOAT32_MAX)
    total = fold("sum", activate("exp", x - peak))
    return activate("log", total) + reshape(peak, total.shape)


def _position(kind: str, call: Call) -> Value:
    x, axis, keepdims = call[0], call.get("axis", 0), call.get("keepdims", 1)
    if not call.flag("select_last_index"):
        return cast(_reduced(kind, x, axis, keepdims), INT64)
    backward = _reduced(kind, forms.sliced(x, {axis: slice(None, None, -1)}), axis, keepdims)
    return constant(x.shape[axis] - 1, INT64) - cast(backward, INT64)


def _along_axis(function: Any, call: Call) -> Value:
    """Before opset 13, all axes from ``axis`` on counted as one."""
    x, axis = call[0], axis_in(call.get("axis"), call[0].ndim)
    if call.opset >= 13 or axis == x.ndim - 1:
        result: Value = function(x, axis)
        return result
    return reshape(function(reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), -1), x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    on, off = constant(1, x.dtype), constant(0, x.dtype)
    return forms.one_hot(_reduced("argmax", x, axis, False), x.shape[axis], on, off, axis)


def _top_k(call: Call) -> list[Value]:
    # The order is free if it is not sorted.
    call.ignore("sorted")
    op = ops.TopK(call.number(1, "k"), axis=call.get("axis", -1), largest=call.get("largest", 1))
    values, indices = apply_all(op, src=call[0])
    return [values, cast(indices, INT64)]


def _running_sum(call: Call) -> Value:
    flags = {name: call.get(name, 0) for name in ("exclusive", "reverse")}
    return apply(ops.CumSum(call.number(1), **flags), call[0])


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


def _layer_norm(center: bool, call: Call) -> list[Value]:
    x, scale, bias = call[0], call[1], call.optional(2)
    axis, epsilon = axis_in(call.get("axis"), x.ndim), call.get("epsilon")
    op, weights = (
        ops.LayerNorm(axis, epsilon=epsilon, center=center),
        [*filter(None, (scale, bias))],
    )
    for v in weights:
        require_broadcast(v, x.shape)
    if any(v.ndim > x.ndim - axis or v.dtype != x.dtype for v in weights):
        scaled = apply(op, widened(x)) * widened(scale)
        result = cast(scaled + widened(bias) if bias else scaled, scale.dtype)
    else:
        result = apply(op, x, scale=scale, bias=bias)
    if not center or not any(call.outputs[1:]):
        return [result]
    mean = _reduced("mean", widened(x), range(axis, x.ndim))
    variance = _reduced("mean", activate("square", widened(x) - mean), range(axis, x.ndim))
    return [result, mean, activate("rsqrt", variance + epsilon)]


def _l1_normalization(call: Call) -> Value:
    norm = _reduced("sum", activate("abs", call[0]), call.get("axis"))
    return forms.select(forms.compare("not_equal", norm, 0), call[0] / norm, 0)


def _lp_normalization(call: Call) -> Value:
    if call.choice("p", (2, 1)) == 1:
        return in_float32(_l1_normalization, call)
    return apply(ops.L2Normalize(call.get("axis"), epsilon=0), call[0])


def _local_response(call: Call) -> Value:
    settings = {name: call.get(name) for name in ("alpha", "beta", "bias")}
    return forms.through_nhwc(
        partial(apply, ops.LocalResponseNorm(call.get("size"), **settings)), call[0]
    )


CONVERTERS: dict[str, Converter] = {
    "ArgMax": partial(_position, "argmax"),
    "ArgMin": partial(_position, "argmin"),
    "BatchNormalization": _batch_norm,
    "CumSum": _running_sum,
    "GlobalAveragePool": lambda call: _reduced("mean", call[0], range(2, call[0].ndim)),
    "GlobalMaxPool": lambda call: _reduced("max", call[0], range(2, call[0].ndim)),
    "GroupNormalization": _group_norm,
    "Hardmax": partial(_along_axis, _hardmax),
    "InstanceNormalization": _group_norm,
    "LRN": _local_response,
    "LayerNormalization": partial(_layer_norm, True),
    "LogSoftmax": partial(_along_axis, lambda x, axis: apply(ops.Softmax(axis, log=True), x)),
    "LpNormalization": _lp_normalization,
    "RMSNormalization": partial(_layer_norm, False),
    "ReduceL1": lambda call: _fold(call, "sum", activate("abs", call[0])),
    "ReduceL2": partial(in_float32, _norm),
    "ReduceLogSum": partial(in_float32, _log_sum),
    "ReduceLogSumExp": partial(in_float32, _log_sum_exp),
    "ReduceMax": partial(_reduction, "max"),
    "ReduceMean": _mean,
    "ReduceMin": partial(_reduction, "min"),
    "ReduceProd": partial(_reduction, "prod"),
    "ReduceSum": partial(_reduction, "sum"),
    "ReduceSumSquare": partial(_reduction, "sum_squares"),
    "Softmax": partial(_along_axis, lambda x, axis: apply(ops.Softmax(axis), x)),
    "TopK": _top_k,
}
