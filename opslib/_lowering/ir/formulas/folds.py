"""How elements enter and leave the accumulator of a pooling or a reduction."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from opslib._core.sizes import largest
from opslib._core.tensor_info import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    UINT8,
    UINT32,
    DType,
    TensorInfo,
    kind_of,
    scales,
    zero_points,
)
from opslib.ops._checks import stored_alike
from opslib.ops.elementwise import Fused, clamp_range
from .quantization import centered, code_of, code_range, real_value, stored_value
from .tracing import Expr, Formula, clamp, setting, trace, where

Fold = Literal["sum", "prod", "max", "min"]


class Accumulation(NamedTuple):
    fold: Fold
    load: Callable[[Expr], Expr]
    # Set if `load` only subtracts this zero point, which can then be done once for a whole sum.
    zero_point: int | None = None


def accumulation(
    kind: str, src: TensorInfo, terms: int, float_sums: DType = FLOAT64
) -> Accumulation:
    """An accumulator wide enough for ``terms`` elements. Integer sums are exact; int64 wraps."""
    if kind in ("max", "min"):
        dtype = FLOAT32 if src.dtype in FLOATS else UINT8 if src.dtype == BOOL else src.dtype
        return Accumulation("max" if kind == "max" else "min", lambda x: x.to(dtype))
    if src.dtype == INT64:
        return Accumulation("prod" if kind == "prod" else "sum", lambda x: x)
    if kind == "prod":
        exact = src.quantization is None
        return Accumulation("prod", lambda x: (x if exact else real_value(x, src)).to(FLOAT64))

    power = 2 if kind == "sum_squares" else 1
    if src.dtype in FLOATS:
        dtype = FLOAT64 if power == 2 else float_sums
    else:
        most = largest(terms) * 2 ** (8 * src.dtype.itemsize * power)
        dtype = INT32 if most <= 2**31 else INT64 if most <= 2**63 else FLOAT64

    def load(x: Expr) -> Expr:
        term = (centered(x, src) if src.quantization else x).to(dtype)
        return term * term if power == 2 else term

    sums_codes = src.quantization and power == 1 and src.dtype.itemsize == 1
    return Accumulation("sum", load, int(zero_points(src)) if sums_codes else None)


def reduction_formulas(
    accumulator: Accumulation, src: TensorInfo, terms: int, finish: Callable[[Expr], Expr]
) -> tuple[Fold, Formula, Formula]:
    """The fold, load and finish of a `Reduction` that has ``terms`` elements in each result."""
    load = trace(lambda x, position: accumulator.load(x), src.dtype, INT32)
    if accumulator.zero_point is None:
        return accumulator.fold, load, trace(finish, load.dtype)
    excess = setting(terms * accumulator.zero_point, load.dtype)
    widen = trace(lambda x, position: x.to(load.dtype), src.dtype, INT32)
    return accumulator.fold, widen, trace(lambda total: finish(total - excess), load.dtype)


def identity(fold: str, dtype: DType) -> float:
    """The value that changes nothing when it is combined with another."""
    if fold in ("sum", "prod"):
        return int(fold == "prod")
    if kind_of(dtype) == "f":
        return -math.inf if fold == "max" else math.inf
    return np.iinfo(dtype).min if fold == "max" else np.iinfo(dtype).max


def combining(fold: Fold, dtype: DType) -> Formula:
    primitive = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}[fold]
    return trace(lambda a, b: a.apply(primitive, b), dtype, dtype)


def rank_of(x: Expr) -> Expr:
    """An int32 that sorts as ``x`` does, with NaN above all."""
    if x.dtype not in FLOATS:
        return x.to(INT32) ^ -(2**31) if x.dtype == UINT32 else x.to(INT32)
    real = x.to(FLOAT32)
    bits = real.bits_as(INT32)
    # From sign and magnitude to two's complement, in which -0 equals 0.
    sign = bits >> 31
    return where(real.eq(real), (bits & 0x7FFFFFFF ^ sign) - sign, 2**31 - 1)


def store_selected(value: Expr, src: TensorInfo, dst: TensorInfo, fused: Fused = None) -> Expr:
    """Stores an element picked from ``src``, and requantizes it only if ``dst`` differs."""
    if src.quantization is None:
        return stored_value(value, dst, fused) if src.dtype in FLOATS else value.to(dst.dtype)
    if not stored_alike(src, dst) or clamp_range(fused) is None:
        return stored_value(real_value(value, src), dst, fused)
    return clamp(value, *(setting(code, dst.dtype) for code in code_range(dst, fused)))


def store_mean(
    total: Expr, count: Expr, src: TensorInfo, dst: TensorInfo, fused: Fused = None
) -> Expr:
    """Stores ``total / count``. With equal scales, a quantized mean is correctly rounded."""
    if src.quantization is None:
        return stored_value((total / count.to(total.dtype)).to(FLOAT32), dst, fused)
    steps = total.to(count.dtype)
    if clamp_range(fused) is None:
        return stored_value((steps / count).to(FLOAT32) * setting(scales(src), FLOAT32), dst, fused)
    ratio = min(float(scales(src)) / float(scales(dst)), float(np.finfo(count.dtype).max))
    return code_of(steps * setting(ratio, count.dtype) / count, dst, fused)
