"""What happens to a finished sum of products on its way to the output."""

from collections.abc import Callable

import numpy as np

from opslib._core.arguments import FLOAT32_MAX
from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32, FLOATS, INT32, INT64, TensorInfo, scales, zero_points
from opslib._lowering.ir.formulas.quantization import (
    code_limits,
    code_of,
    code_range,
    fixed_point,
    stored_value,
)
from opslib._lowering.ir.formulas.tracing import (
    Expr,
    at_least,
    at_most,
    clamp,
    literal,
    setting,
    trace,
    where,
)
from opslib._lowering.ir.tasks.products import Epilogue
from opslib._lowering.ir.tensors import Tensor
from opslib.ops.elementwise import Fused, clamp_range


def product_epilogue(
    src: TensorInfo,
    weights: TensorInfo,
    dst: TensorInfo,
    *,
    activation: Fused,
    rounding: str,
    bias: Tensor | None = None,
) -> Epilogue:
    """Turns a sum into a stored output. An integer ``bias`` is added exactly, even beyond int32."""
    if src.dtype in FLOATS:
        return Epilogue(trace(lambda total: stored_value(total, dst, activation), FLOAT32))
    biases = () if bias is None else (bias,)
    if dst.dtype == INT32:
        return _epilogue(_saturated_total, *biases)

    sum_scales = scales(weights).ravel() * np.float64(scales(src))
    if dst.dtype in FLOATS or clamp_range(activation) is None:

        def through_reals(total: Expr, scale: Expr, *bias: Expr) -> Expr:
            return stored_value(_float_total(total, *bias) * scale, dst, activation)

        return _epilogue(through_reals, _as_float32(sum_scales), *biases)

    multipliers = sum_scales / np.float64(scales(dst))
    if rounding != "float":
        return _fixed_point_epilogue(multipliers, dst, activation, biases, rounding == "double")

    def in_float(total: Expr, multiplier: Expr, *bias: Expr) -> Expr:
        return code_of(_float_total(total, *bias) * multiplier, dst, activation)

    return _epilogue(in_float, _as_float32(multipliers), *biases)


def _epilogue(function: Callable[..., Expr], *operands: Array | Tensor) -> Epilogue:
    return Epilogue(trace(function, INT32, *(x.dtype for x in operands)), operands)


def _saturated_total(total: Expr, bias: Expr | None = None) -> Expr:
    if bias is None:
        return total
    low, high = code_limits(INT32)
    return clamp(total, low - at_most(bias, 0), high - at_least(bias, 0)) + bias


def _float_total(total: Expr, bias: Expr | None = None) -> Expr:
    """``total + bias`` as float32. Their 16-bit halves are added separately, which is exact."""
    if bias is None:
        return total.to(FLOAT32)
    upper, lower = (total >> 16) + (bias >> 16), (total & 0xFFFF) + (bias & 0xFFFF)
    return upper.to(FLOAT32).apply("multiply_add", 2.0**16, lower.to(FLOAT32))


def _as_float32(values: Array) -> Array:
    # An infinite multiplier would turn a sum of zero into NaN.
    return np.asarray(np.minimum(values, FLOAT32_MAX), np.float32)


def _fixed_point_epilogue(
    multipliers: Array, dst: TensorInfo, clamping: Fused, biases: tuple[Tensor, ...], twice: bool
) -> Epilogue:
    mantissas, exponents = np.array([fixed_point(m) for m in multipliers], np.int32).T
    # Double rounding leaves the division by 2^-exponent to a second shift, rounded on its own.
    second_shifts = np.maximum(-exponents, 0) * twice
    first_shifts = 31 - exponents - second_shifts
    zero_point = int(zero_points(dst))
    low, high = (code - zero_point for code in code_range(dst, clamping))

    def half_of(shift: Expr) -> Expr:
        return (literal(1, INT64) << shift) >> 1

    def requantize(total: Expr, mantissa: Expr, first: Expr, second: Expr, *bias: Expr) -> Expr:
        first, second = first.to(INT64), second.to(INT64)
        product = sum((x.to(INT64) for x in bias), total.to(INT64)) * mantissa.to(INT64)
        # Adding the half after most of the shift keeps the largest products within int64.
        steps = ((product >> (first - 1)) + 1) >> 1
        if twice:
            magnitude = (abs(steps) + half_of(second)) >> second
            steps = where(steps < 0, -magnitude, magnitude)
        steps = clamp(steps, setting(low, INT64), setting(high, INT64)).to(INT32)
        return (steps + setting(zero_point, INT32)).to(dst.dtype)

    arrays = tuple(a.astype(np.int32) for a in (mantissas, first_shifts, second_shifts))
    return _epilogue(requantize, *arrays, *biases)
