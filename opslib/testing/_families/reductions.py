"""The strategies and tolerances of reductions and running sums."""

import math
from typing import Any

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import BOOL, FLOATS, INT32, INT64, QUANTIZED, DType, TensorInfo
from .._case import Case, strategy_for
from .._strategies import rarely, shapes, tensors
from .common import any_axis, line_shape, numeric, requantized
from .intervals import (
    EPSILON,
    NEGLIGIBLE,
    Interval,
    activated,
    float_tolerance_for,
    in_float32,
    magnitude,
)


@strategy_for(ops.Reduce, (*FLOATS, *QUANTIZED, INT32, INT64, BOOL))
def reduce(draw: st.DrawFn, dtype: DType) -> Case:
    selecting: list[Any] = ["max", "min", "argmax", "argmin"]
    fewer = {BOOL: ["any", "all", "max", "min"], INT64: ["sum", "prod", *selecting]}
    kinds = fewer.get(dtype, ["sum", "mean", "prod", "sum_squares", *selecting])
    kind: Any = draw(st.sampled_from(kinds))
    # A long product leaves float64's range on the way, at a point that depends on the order.
    most = 32 if kind == "prod" else 200_000 if rarely(draw) else 6000
    src = numeric(draw, dtype, shapes(0, 5, empty=kind not in selecting, most=most))
    some_axes = (
        st.lists(st.integers(-src.ndim, src.ndim - 1), max_size=4) if src.ndim else st.just([])
    )
    op = ops.Reduce(kind, axes=draw(st.one_of(some_axes, st.none())), keepdims=draw(st.booleans()))
    dst = (
        None if "arg" in kind else requantized(draw, src, required=kind in ("prod", "sum_squares"))
    )
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=dst)


@strategy_for(ops.CumSum, (*FLOATS, INT32, INT64))
def cumsum(draw: st.DrawFn, dtype: DType) -> Case:
    shape = line_shape(draw, 1)
    shape = (math.prod(shape),) if rarely(draw) else shape
    op = ops.CumSum(
        any_axis(draw, len(shape)), exclusive=draw(st.booleans()), reverse=draw(st.booleans())
    )
    return Case(op, {"src": draw(tensors(TensorInfo(shape, dtype)))})


@float_tolerance_for(ops.CumSum, ops.Reduce)
def fold_tolerance(case: Case, slot: str) -> Interval | None:
    if isinstance(case.op, ops.Reduce) and case.op.kind in ("max", "min"):
        return None
    error = 32 * EPSILON * in_float32(case, magnitude) + NEGLIGIBLE
    return activated(in_float32(case), error, None, case)
