"""What happens to a finished sum of products on its way to the output."""

import math
from typing import Literal, NamedTuple

import numpy as np

from .._arguments import FLOAT32_MAX
from .._arrays import Array
from .._tensor_info import FLOAT32, FLOATS, INT32, INT64, DType, TensorInfo, scales, zero_points
from ..ops.activation import Fused, clamp_range
from .formula import Expr, Formula, clamp, literal, setting, trace, where
from .plan import Tensor
from .quantization import code_of, code_range, fixed_point, stored_value

Extent = Literal["single", "filter", "element"]


class Epilogue(NamedTuple):
    """A formula of the sum and of one element from each operand.

    An operand has a single element, or one for each filter, or one for each of the output's.
    """

    formula: Formula
    operands: tuple[Array | Tensor, ...] = ()

    def extents(self, filters: int) -> tuple[Extent, ...]:
        by_size: dict[int, Extent] = {1: "single", filters: "filter"}
        return tuple(by_size.get(math.prod(x.shape), "element") for x in self.operands)


def widening(dtype: DType, zero_point: int) -> Formula:
    """From a stored operand to the float32 or the centered int32 that is multiplied."""
    if dtype in FLOATS:
        return trace(lambda x: x.to(FLOAT32), dtype)
    return trace(lambda x: x.to(INT32) - setting(zero_point, INT32), dtype)


def product_epilogue(
    src: TensorInfo, weights: TensorInfo, dst: TensorInfo, *, activation: Fused, rounding: str
) -> Epilogue:
    if dst.dtype in FLOATS:
        return Epilogue(trace(lambda total: stored_value(total, dst, activation), FLOAT32))
    if dst.dtype == INT32:
        return Epilogue(trace(lambda total: total, INT32))

    sum_scales = scales(weights).ravel() * np.float64(scales(src))
    if clamp_range(activation) is None:

        def through_reals(total: Expr, scale: Expr) -> Expr:
            return stored_value(total.to(FLOAT32) * scale, dst, activation)

        return Epilogue(trace(through_reals, INT32, FLOAT32), (_as_float32(sum_scales),))

    multipliers = sum_scales / np.float64(scales(dst))
    if rounding != "float":
        return _fixed_point_epilogue(multipliers, dst, activation, twice=rounding == "double")

    def in_float(total: Expr, multiplier: Expr) -> Expr:
        return code_of(total.to(FLOAT32) * multiplier, dst, activation)

    return Epilogue(trace(in_float, INT32, FLOAT32), (_as_float32(multipliers),))


def _as_float32(values: Array) -> Array:
    # An infinite multiplier would turn a sum of zero into NaN.
    return np.asarray(np.minimum(values, FLOAT32_MAX), np.float32)


def _fixed_point_epilogue(
    multipliers: Array, dst: TensorInfo, clamping: Fused, *, twice: bool
) -> Epilogue:
    mantissas, exponents = np.array([fixed_point(m) for m in multipliers], np.int32).T
    # Double rounding leaves the division by 2^-exponent to a second shift, rounded on its own.
    second_shifts = np.maximum(-exponents, 0) * twice
    first_shifts = 31 - exponents - second_shifts
    zero_point = int(zero_points(dst))
    low, high = (code - zero_point for code in code_range(dst, clamping))

    def half_of(shift: Expr) -> Expr:
        return (literal(1, INT64) << shift) >> 1

    def requantize(total: Expr, mantissa: Expr, first: Expr, second: Expr) -> Expr:
        first, second = first.to(INT64), second.to(INT64)
        steps = (total.to(INT64) * mantissa.to(INT64) + half_of(first)) >> first
        if twice:
            magnitude = (abs(steps) + half_of(second)) >> second
            steps = where(steps < 0, -magnitude, magnitude)
        steps = clamp(steps, setting(low, INT64), setting(high, INT64)).to(INT32)
        return (steps + setting(zero_point, INT32)).to(dst.dtype)

    arrays = tuple(a.astype(np.int32) for a in (mantissas, first_shifts, second_shifts))
    return Epilogue(trace(requantize, INT32, INT32, INT32, INT32), arrays)
