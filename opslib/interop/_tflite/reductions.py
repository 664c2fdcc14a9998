"""TFLite's reductions and cumulative sums."""

from functools import partial
from typing import Any

from opslib import ops
from opslib._core.tensor_info import BOOL, INT32, INT64, UINT8, UINT64
from opslib._errors import ModelError
from .._ir.forms import cast, integer_mean
from .._ir.values import Value, apply
from .._source import supported
from .call import Call, Converter


def _reduction(kind: Any, call: Call) -> Value:
    x, axes = call[0], call.integers(1)
    # A scalar is its own result, whatever the axes.
    reduce = partial(ops.Reduce, axes=axes if x.ndim else [], keepdims=call.options["keep_dims"])
    if x.dtype.kind not in "iu" or x.info.quantization or kind not in ("mean", "sum", "prod"):
        return call.apply(reduce(kind), x)
    if kind == "mean":
        if x.dtype == UINT64:
            raise ModelError("a mean of uint64 is not supported")
        return integer_mean(x, partial(apply, reduce("sum")))
    return cast(apply(reduce(kind), x if x.dtype == INT32 else cast(x, INT64)), x.dtype)


def _arg_reduction(kind: Any, call: Call) -> Value:
    x, dtype = call[0], call.outputs[0].dtype
    call.require_type("output_type", dtype)
    supported("the output type", dtype.name, ("int32", "int64"))
    op = ops.Reduce(kind, axes=call.integer(1))
    return cast(apply(op, cast(x, UINT8) if x.dtype == BOOL else x), dtype)


def _cumulative_sum(call: Call) -> Value:
    flags = {"exclusive": call.options["exclusive"], "reverse": call.options["reverse"]}
    return apply(ops.CumSum(call.integer(1), **flags), call[0])


CONVERTERS: dict[str, Converter] = {
    "ARG_MAX": partial(_arg_reduction, "argmax"),
    "ARG_MIN": partial(_arg_reduction, "argmin"),
    "CUMSUM": _cumulative_sum,
    "MEAN": partial(_reduction, "mean"),
    "SUM": partial(_reduction, "sum"),
    **{f"REDUCE_{x.upper()}": partial(_reduction, x) for x in ("all", "any", "max", "min", "prod")},
}
