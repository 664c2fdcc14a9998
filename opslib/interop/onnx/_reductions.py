"""ONNX's reductions, selections and normalizations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ..._arguments import FLOAT32_MAX
from ..._errors import ModelError
from ..._lowering.folds import identity
from ..._tensor_info import BOOL, FLOAT32, FLOAT64, INT64
from .. import _forms as forms
from .._forms import activate, axis_in, cast, reshape
from .._values import Value, apply, apply_all, constant
from ._call import Call, Converter


def _reduced(kind: Any, x: Value, axes: Any, keepdims: Any = True) -> Value:
    if kind in ("max", "min") and not x.info.size:
        shape = np.zeros(x.shape).sum(axes and tuple(axes), keepdims=bool(keepdims)).shape
        nothing = kind == "min" if x.dtype == BOOL else identity(kind, x.dtype)
        return forms.filled(shape, constant(nothing, x.dtype))
    if kind == "mean" and x.dtype.kind != "f":
        total = _reduced("sum", x, axes, keepdims)
        return total.combined("trunc_div", x.info.size // max(total.info.size, 1))
    return apply(ops.Reduce(kind, axes=axes, keepdims=keepdims), x)


def _axes(call: Call) -> list[int] | None:
    return call.setting(1, "axes") or ([] if call.get("noop_with_empty_axes") else None)


def _reduction(kind: str, call: Call, x: Value | None = None) -> Value:
    return _reduced(kind, x or call[0], _axes(call), call.get("keepdims", 1))


def _in_float32(function: Callable[[Call, Value], Value], call: Call) -> Value:
    """For a function of a sum, which may be beyond the range of float16 when its result is not."""
    x = call[0]
    return cast(function(call, x if x.dtype == FLOAT64 else cast(x, FLOAT32)), x.dtype)


def _log_sum_exp(call: Call, x: Value) -> Value:
    # An infinite peak is not subtracted, or it would turn into NaN.
    peak = activate("clamp", _reduced("max", x, _axes(call)), min=-FLOAT32_MAX, max=FLOAT32_MAX)
    total = _reduction("sum", call, activate("exp", x - peak))
    return activate("log", total) + reshape(peak, total.shape)


def _position(kind: str, call: Call) -> Value:
    x, axis, keepdims = call[0], call.get("axis", 0), call.get("keepdims", 1)
    if not call.get("select_last_index"):
        return cast(_reduced(kind, x, axis, keepdims), INT64)
    backward = _reduced(kind, forms.sliced(x, {axis: slice(None, None, -1)}), axis, keepdims)
    return constant(x.shape[axis] - 1, INT64) - cast(backward, INT64)


def _along_axis(function: Any, call: Call) -> Value:
    """Before opset 13, all axes from ``axis`` on counted as one."""
    x, axis = call[0], call.get("axis", -1 if call.opset >= 13 else 1)
    if call.opset >= 13 or axis_in(axis, x.ndim) == x.ndim - 1:
        result: Value = function(x, axis)
        return result
    return reshape(function(reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), -1), x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    on, off = constant(1, x.dtype), constant(0, x.dtype)
    return forms.one_hot(_reduced("argmax", x, axis, False), x.shape[axis], on, off, axis)


def _top_k(call: Call) -> list[Value]:
    op = ops.TopK(call.number(1, "k"), axis=call.get("axis", -1), largest=call.get("largest", 1))
    values, indices = apply_all(op, src=call[0])
    return [values, cast(indices, INT64)]


def _running_sum(call: Call) -> Value:
    flags = {name: call.get(name, 0) for name in ("exclusive", "reverse")}
    return apply(ops.CumSum(call.number(1), **flags), call[0])


def _batch_norm(call: Call) -> Value:
    if call.get("training_mode") or not call.get("spatial", 1):
        raise ModelError("training mode and spatial=0 are not supported")
    x, *vectors = call.operands
    slots = zip(("scale", "bias", "mean", "variance"), vectors, strict=True)
    op = ops.BatchNorm(call.get("epsilon", 1e-5), layout="nchw")
    images = x if x.ndim > 1 else reshape(x, (-1, 1))
    return reshape(apply(op, images, **{slot: cast(v, x.dtype) for slot, v in slots}), x.shape)


def _group_norm(call: Call) -> Value:
    x, op = (
        call[0],
        partial(ops.GroupNorm, call.get("num_groups"), epsilon=call.get("epsilon", 1e-5)),
    )
    # Opset 18 has a scale and a bias for each group, not for each channel.
    scale, bias = (forms.repeated(v, x.shape[1] // v.info.size) for v in (call[1], call[2]))
    if x.ndim != 4:
        return apply(op(layout="nchw"), x, scale=scale, bias=bias)
    return forms.through_nhwc(partial(apply, op(), scale=scale, bias=bias), x)


def _layer_norm(center: bool, call: Call) -> Value | None:
    x, axis = call[0], axis_in(call.get("axis", -1), call[0].ndim)
    if call.outputs > 1:
        return None
    op = ops.LayerNorm(axis, epsilon=call.get("epsilon", 1e-5), center=center)
    if any(v.ndim > x.ndim - axis or v.dtype != x.dtype for v in call.inputs[1:] if v):
        scaled = cast(apply(op, x), call[1].dtype) * call[1]
        return scaled if call.optional(2) is None else scaled + call[2]
    return apply(op, x, scale=call[1], bias=call.optional(2))


def _lp_normalization(call: Call) -> Value:
    x, axis = call[0], call.get("axis", -1)
    if call.get("p", 2) == 2:
        return apply(ops.L2Normalize(axis, epsilon=0), x)
    norm = _reduced("sum", activate("abs", x), axis)
    return forms.select(forms.compare("not_equal", norm, 0), x / norm, 0)


def _local_response(call: Call) -> Value:
    settings = {
        name: call.get(name) for name in ("alpha", "beta", "bias") if name in call.attributes
    }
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
    "ReduceL1": lambda call: _reduction("sum", call, activate("abs", call[0])),
    "ReduceL2": partial(
        _in_float32, lambda call, x: activate("sqrt", _reduction("sum_squares", call, x))
    ),
    "ReduceLogSum": partial(
        _in_float32, lambda call, x: activate("log", _reduction("sum", call, x))
    ),
    "ReduceLogSumExp": partial(_in_float32, _log_sum_exp),
    "ReduceMax": partial(_reduction, "max"),
    "ReduceMean": partial(_reduction, "mean"),
    "ReduceMin": partial(_reduction, "min"),
    "ReduceProd": partial(_reduction, "prod"),
    "ReduceSum": partial(_reduction, "sum"),
    "ReduceSumSquare": partial(_reduction, "sum_squares"),
    "Softmax": partial(_along_axis, lambda x, axis: apply(ops.Softmax(axis), x)),
    "TopK": _top_k,
}
