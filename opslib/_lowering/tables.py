"""Functions of an 8-bit element as 256-entry tables, built on the host for every backend."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array
from .._tensor_info import FLOAT32, UINT8, TensorInfo, scales, zero_points
from .formula import Expr, Formula, clamp, evaluate, setting, trace
from .quantization import quantize_away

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
    "copy_sign": np.copysign,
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


def _look_up(stored: Expr, codes: Array, table: Array) -> Expr:
    low, high = table.min(), table.max()
    if table.dtype == codes.dtype and np.array_equal(table, np.clip(codes, low, high)):
        return clamp(stored, setting(low, table.dtype), setting(high, table.dtype))
    return setting(table, table.dtype).apply("look_up", stored.bits_as(UINT8))
