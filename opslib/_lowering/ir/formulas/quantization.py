"""Formulas that move between stored elements and real numbers."""

import math
from collections.abc import Callable

import numpy as np

from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    BYTES,
    FLOAT32,
    FLOATS,
    INT32,
    DType,
    TensorInfo,
    kind_of,
    scales,
    zero_points,
)
from opslib.ops.elementwise import Fused, clamp_range
from .activations import activate
from .tracing import Expr, Formula, at_least, at_most, clamp, setting, trace, where


def centered(stored: Expr, info: TensorInfo, dtype: DType = INT32) -> Expr:
    """The stored integer less its zero point."""
    return stored.to(dtype) - setting(zero_points(info), dtype)


def real_value(stored: Expr, info: TensorInfo) -> Expr:
    """The float32 that an element of a float or per-tensor quantized tensor stands for."""
    if info.quantization is None:
        return stored.to(FLOAT32)
    return centered(stored, info).to(FLOAT32) * setting(scales(info), FLOAT32)


def stored_value(real: Expr, info: TensorInfo, fused: Fused = None) -> Expr:
    """The inverse of `real_value`, after an activation."""
    if info.quantization is None:
        return activate(real, fused).to(info.dtype)
    if clamp_range(fused) is None:
        real, fused = activate(real, fused), None
    scale = float(scales(info))
    if info.dtype not in BYTES or not 2.0**-120 < scale < 2.0**120:
        return code_of(zero_if_nan(real / setting(scale, FLOAT32)), info, fused)
    divisor = (setting(value, FLOAT32) for value in (scale, 1 / scale))
    zero_point = setting(zero_points(info), INT32)
    code = real.apply("divide_to_byte", *divisor, zero_point, dtype=info.dtype)
    if code_range(info, fused) == code_limits(info.dtype):
        return code
    return clamp(code, *(setting(limit, info.dtype) for limit in code_range(info, fused)))


def zero_if_nan(x: Expr) -> Expr:
    return where(x.eq(x), x, 0)


def code_of(steps: Expr, info: TensorInfo, clamping: Fused = None) -> Expr:
    """Quantizes a float that is already in units of the scale, and is not NaN."""
    low, high = code_range(info, clamping)
    zero_point = int(zero_points(info))
    steps = at_most(steps, setting(high - zero_point, steps.dtype))
    if low > code_limits(info.dtype)[0] or not _rounding_saturates(steps, info.dtype):
        steps = at_least(steps, setting(low - zero_point, steps.dtype))
    return round_to_code(steps, setting(zero_point, INT32), info.dtype)


def _rounding_saturates(steps: Expr, dtype: DType) -> bool:
    return steps.dtype == FLOAT32 and dtype in BYTES


def round_to_code(steps: Expr, zero_point: Expr, dtype: DType) -> Expr:
    """Rounds ties to even, then adds the zero point. The result must fit ``dtype``."""
    if _rounding_saturates(steps, dtype):
        return steps.apply("round_to_byte", zero_point, dtype=dtype)
    return (steps.apply("round").to(INT32) + zero_point).to(dtype)


def code_limits(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def code_range(info: TensorInfo, clamping: Fused = None) -> tuple[int, int]:
    """The lowest and highest stored integer that remain after a clamping activation."""
    bounds = clamp_range(clamping)
    assert bounds is not None
    low, high = quantize_away(np.array(bounds, np.float32), info)
    return int(low), int(high)


def quantize_even(real: Array, info: TensorInfo) -> Array:
    """Quantizes float32 values on the host, ties to even."""
    return _quantize(real, info, np.rint)


def quantize_away(real: Array, info: TensorInfo) -> Array:
    """Quantizes float32 values on the host, ties away from zero, as activations do."""
    return _quantize(real, info, lambda steps: np.trunc(steps + np.copysign(0.5, steps)))


def _quantize(real: Array, info: TensorInfo, rounded: Callable[[Array], Array]) -> Array:
    with np.errstate(over="ignore"):
        steps = np.nan_to_num(real / scales(info)).astype(np.float64)
    codes = np.clip(rounded(steps) + zero_points(info), *code_limits(info.dtype))
    return np.asarray(codes, info.dtype)


def plus_half_away(x: Expr) -> Expr:
    """Moves a float32 away from zero, so that truncating it rounds ties away from zero."""
    # Just under a half: adding 0.5 itself would carry 0.49999997 up to 1.
    return x + setting(0.5 - 2**-25, FLOAT32).apply("copy_sign", x)


def stored_value_away(real: Expr, info: TensorInfo) -> Expr:
    """`quantize_away` as a formula."""
    steps = plus_half_away(zero_if_nan(real / setting(scales(info), FLOAT32)))
    zero_point = int(zero_points(info))
    bounds = (setting(code - zero_point, FLOAT32) for code in code_range(info))
    return (clamp(steps, *bounds).to(INT32) + setting(zero_point, INT32)).to(info.dtype)


def saturate(x: Expr, dtype: DType) -> Expr:
    """Converts to an integer type, rounding toward zero and saturating. NaN gives 0."""
    codes = np.iinfo(dtype)
    if x.dtype == INT32 and dtype in BYTES:
        return x.apply("saturate_to_byte", dtype=dtype)
    if kind_of(x.dtype) != "f":
        own = np.iinfo(x.dtype)
        return clamp(x, max(own.min, codes.min), min(own.max, codes.max)).to(dtype)
    # The largest integer may not be exact as a float, but the power of two above it is.
    above = float(codes.max + 1)
    x = at_least(zero_if_nan(x), float(codes.min))
    return where(x < above, where(x < above, x, 0).to(dtype), codes.max)


def fixed_point(multiplier: float) -> tuple[int, int]:
    """``multiplier`` as ``mantissa * 2 ** (exponent - 31)``, with a 31-bit mantissa."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    if mantissa == 2**31:
        mantissa, exponent = mantissa // 2, exponent + 1
    # From 2^29 up every sum but zero saturates, so a larger exponent changes nothing.
    return (0, 0) if exponent < -31 else (mantissa, min(exponent, 30))


def widening(dtype: DType, zero_point: int) -> Formula:
    """From a stored operand to the float32 or the centered int32 that is multiplied."""
    if dtype in FLOATS:
        return trace(lambda x: x.to(FLOAT32), dtype)
    return trace(lambda x: x.to(INT32) - setting(zero_point, INT32), dtype)
