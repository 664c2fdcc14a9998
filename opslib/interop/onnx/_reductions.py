"""ONNX's reductions and cumulative sums."""

from functools import partial
from typing import Any

from opslib import ops
from opslib._core.arguments import FLOAT32_MAX
from opslib._core.tensor_info import BOOL, FLOAT32, INT64, kind_of
from opslib._lowering.ir.formulas.folds import identity
from .._ir import forms
from .._ir.forms import activate, cast, reshape
from .._ir.values import Value, apply, constant
from . import _integers
from ._call import Call, Converter, in_float32


def reduced(kind: Any, x: Value, axes: Any, keepdims: Any = True) -> Value:
    if kind in ("max", "min") and not x.info.size:
        shape = reduced("sum", cast(x, FLOAT32), axes, keepdims).shape
        nothing = kind == "min" if x.dtype == BOOL else identity(kind, x.dtype)
        return forms.filled(shape, constant(nothing, x.dtype))
    if kind == "sum_squares" and x.dtype == INT64:
        kind, x = "sum", x * x
    return apply(ops.Reduce(kind, axes=axes, keepdims=keepdims), x)


def _axes(call: Call) -> list[int] | None:
    keeps_all = call.flag("noop_with_empty_axes")
    return call.setting(1, "axes") or ([] if keeps_all else None)


def _reduction(kind: str, call: Call, x: Value | None = None) -> Value:
    """Reduces ``x``, or else the node's input, along the node's axes."""
    return reduced(kind, x or call[0], _axes(call), call.flag("keepdims"))


def _mean(call: Call) -> Value:
    if kind_of(call[0].dtype) != "f":
        return forms.integer_mean(call[0], partial(_reduction, "sum", call))
    return _reduction("mean", call)


def _norm(call: Call) -> Value:
    if kind_of(call[0].dtype) != "f":
        return _integers.norm(call[0], partial(_reduction, "sum", call))
    return activate("sqrt", _reduction("sum_squares", call))


def _log_sum(call: Call) -> Value:
    if kind_of(call[0].dtype) != "f":
        return _integers.log_sum(call[0], partial(_reduction, "sum", call))
    return activate("log", _reduction("sum", call))


def _log_sum_exp(call: Call) -> Value:
    x, add_up = call[0], partial(_reduction, "sum", call)
    peak = reduced("max", x, _axes(call))
    if kind_of(x.dtype) != "f":
        return _integers.log_sum_exp(x, peak, add_up)
    # An infinite peak is not subtracted, or it would turn into NaN.
    peak = activate("clamp", peak, min=-FLOAT32_MAX, max=FLOAT32_MAX)
    total = add_up(activate("exp", x - peak))
    return activate("log", total) + reshape(peak, total.shape)


def _arg_reduction(kind: str, call: Call) -> Value:
    x, axis, keepdims = call[0], call.get("axis", 0), call.get("keepdims", 1)
    if not call.flag("select_last_index"):
        return cast(reduced(kind, x, axis, keepdims), INT64)
    backward = reduced(kind, forms.sliced(x, {axis: slice(None, None, -1)}), axis, keepdims)
    return constant(x.shape[axis] - 1, INT64) - cast(backward, INT64)


def _cumulative_sum(call: Call) -> Value:
    flags = {name: call.get(name, 0) for name in ("exclusive", "reverse")}
    return apply(ops.CumSum(call.number(1), **flags), call[0])


CONVERTERS: dict[str, Converter] = {
    **{f"Reduce{x.title()}": partial(_reduction, x) for x in ("max", "min", "prod", "sum")},
    "ArgMax": partial(_arg_reduction, "argmax"),
    "ArgMin": partial(_arg_reduction, "argmin"),
    "CumSum": _cumulative_sum,
    "ReduceL1": lambda call: _reduction("sum", call, activate("abs", call[0])),
    "ReduceL2": partial(in_float32, _norm),
    "ReduceLogSum": partial(in_float32, _log_sum),
    "ReduceLogSumExp": partial(in_float32, _log_sum_exp),
    "ReduceMean": _mean,
    "ReduceSumSquare": partial(_reduction, "sum_squares"),
}
