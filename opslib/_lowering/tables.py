"""Functions of an 8-bit element as 256-entry tables, built on the host for every backend."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array
from .._tensor_info import FLOAT32, INT32, UINT8, TensorInfo, scales, zero_points
from .formula import Expr, Formula, clamp, evaluate, setting, trace
from .quantization import code_limits, quantize_away, quantize_even, saturate

_FRACTION_BITS = 20

# Evaluated in float64, so that a table does not inherit a backend's approximations.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "literal": lambda value, dtype: value,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "multiply_add": lambda a, b, c: a * b + c,
    "divide": np.divide,
    "negate": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "less": np.less,
    "where": np.where,
    "tanh": np.tanh,
    "exp_nonpositive": np.exp,
    "expm1_nonpositive": np.expm1,
    "log1p_unit": np.log1p,
    "normal_tail": np.vectorize(lambda x: math.erfc(x / math.sqrt(2)) / 2),
}


def tabulate(function: Callable[[Expr], Expr], src: TensorInfo, dst: TensorInfo) -> Formula:
    """A formula from stored ``src`` to stored ``dst`` elements, for a function of reals."""
    codes = np.arange(256, dtype=np.uint8).view(src.dtype)
    formula = trace(function, FLOAT32)
    with np.errstate(all="ignore"):
        reals = (codes - zero_points(src)).astype(np.float32) * scales(src)
        results = evaluate(formula.code, _PRIMITIVES, formula.settings, [reals.astype(np.float64)])
        table = quantize_away(results.astype(np.float32), dst)
    return trace(lambda stored: _look_up(stored, codes, table), src.dtype)


def requantization(src: TensorInfo, dst: TensorInfo) -> Formula:
    """From one 8-bit quantization to another, as dequantizing and then quantizing would."""
    codes = np.arange(256, dtype=np.uint8).view(src.dtype)
    with np.errstate(all="ignore"):
        reals = (codes - zero_points(src)).astype(np.float32) * scales(src)
        table = quantize_even(reals, dst)
    if (line := _line_through(codes, table, float(scales(src)) / float(scales(dst)))) is None:
        return trace(lambda stored: _look_up(stored, codes, table), src.dtype)
    slope, intercept = (setting(value, INT32) for value in line)
    return trace(
        lambda stored: saturate(
            (stored.to(INT32) * slope + intercept) >> _FRACTION_BITS, dst.dtype
        ),
        src.dtype,
    )


def _look_up(stored: Expr, codes: Array, table: Array) -> Expr:
    low, high = table.min(), table.max()
    if table.dtype == codes.dtype and np.array_equal(table, np.clip(codes, low, high)):
        return clamp(stored, setting(low, table.dtype), setting(high, table.dtype))
    return setting(table, table.dtype).apply("look_up", stored.bits_as(UINT8))


def _line_through(codes: Array, table: Array, ratio: float) -> tuple[int, int] | None:
    """A fixed-point line that gives exactly the table once it is floored and saturated."""
    if ratio >= 4:
        return None
    x, y, slope = codes.astype(np.int64), table.astype(np.int64), round(ratio * 2**_FRACTION_BITS)
    lowest, highest = code_limits(table.dtype)
    # Each entry bounds the intercept, on one side only if it is saturated.
    at_least = ((y << _FRACTION_BITS) - slope * x)[y > lowest].max(initial=-(2**30))
    below = ((y + 1 << _FRACTION_BITS) - slope * x)[y < highest].min(initial=2**30)
    return (slope, int(at_least)) if at_least < below else None
