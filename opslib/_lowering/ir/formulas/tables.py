"""Functions of an 8-bit element as 256-entry tables, built on the host for every backend."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    FLOAT32,
    INT16,
    INT32,
    UINT8,
    UINT16,
    TensorInfo,
    scales,
    zero_points,
)
from .quantization import code_limits, quantize_away, quantize_even, saturate
from .tracing import Expr, Formula, clamp, evaluate, setting, trace

_FRACTION_BITS = 20

# Evaluated in float64, so that a table does not inherit a backend's approximations.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "literal": lambda value, dtype: np.float64(value),
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "multiply_add": lambda a, b, c: a * b + c,
    "divide": np.divide,
    "negate": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "copy_sign": np.copysign,
    "less": np.less,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "power": np.float_power,
    "where": np.where,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "exp_nonpositive": np.exp,
    "one_plus_exp": lambda x: 1 + np.exp(x),
    "expm1_nonpositive": np.expm1,
    "log1p_unit": np.log1p,
    "hard_swish": lambda x: x * (np.clip(x + 3, 0, 6) * (1 / 6)),
    "erf": np.vectorize(math.erf),
    "gelu": np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
}


def tabulate(function: Callable[[Expr], Expr], src: TensorInfo, dst: TensorInfo) -> Formula:
    """A formula from stored ``src`` to stored ``dst`` elements, for a function of reals."""
    codes = np.arange(256, dtype=np.uint8).view(src.dtype)
    formula = trace(function, FLOAT32, exact=True)
    with np.errstate(all="ignore"):
        reals = (codes - zero_points(src)).astype(np.float32) * scales(src)
        results = evaluate(formula.code, _PRIMITIVES, formula.settings, [reals.astype(np.float64)])
        table = quantize_away(np.asarray(results, np.float32), dst)
    return trace(lambda stored: _look_up(stored, codes, table), src.dtype)


def requantization(src: TensorInfo, dst: TensorInfo) -> Formula:
    """From one 8-bit quantization to another, as dequantizing and then quantizing would."""
    codes = np.arange(256, dtype=np.uint8).view(src.dtype)
    with np.errstate(all="ignore"):
        reals = (codes - zero_points(src)).astype(np.float32) * scales(src)
        table = quantize_even(reals, dst)
    ratio = float(scales(src)) / float(scales(dst))
    fits = (fit(codes, table, ratio) for fit in (_linear_in_16_bits, _linear_in_32_bits))
    linear = next(filter(None, fits), None) if ratio < 4 else None
    return trace(linear or (lambda stored: _look_up(stored, codes, table)), src.dtype)


def _look_up(stored: Expr, codes: Array, table: Array) -> Expr:
    low, high = table.min(), table.max()
    if table.dtype == codes.dtype and np.array_equal(table, np.clip(codes, low, high)):
        return clamp(stored, setting(low, table.dtype), setting(high, table.dtype))
    return setting(table, table.dtype).apply("look_up", stored.bits_as(UINT8))


def _intercepts(x: Array, table: Array, slope: int, bits: int) -> range:
    """The intercepts for which ``(slope * x + intercept) >> bits``, saturated, equals the table."""
    y, (lowest, highest) = table.astype(np.int64), code_limits(table.dtype)
    rise, limit = slope * x.astype(np.int64), 2 ** (bits + 10) + 2 ** (bits + 9)
    # Each entry bounds the intercept, on one side only if it is saturated.
    at_least = ((y << bits) - rise)[y > lowest].max(initial=-limit)
    return range(at_least, ((y + 1 << bits) - rise)[y < highest].min(initial=limit))


def _linear_in_32_bits(codes: Array, table: Array, ratio: float) -> Callable[[Expr], Expr] | None:
    """A multiply, add and shift that gives exactly the table's entries, if there is one."""
    slope = round(ratio * 2**_FRACTION_BITS)
    if not (intercepts := _intercepts(codes, table, slope, _FRACTION_BITS)):
        return None
    factor, term = setting(slope, INT32), setting(intercepts[len(intercepts) // 2], INT32)
    return lambda x: saturate((x.to(INT32) * factor + term) >> _FRACTION_BITS, table.dtype)


def _linear_in_16_bits(codes: Array, table: Array, ratio: float) -> Callable[[Expr], Expr] | None:
    """As `_linear_in_32_bits`, but twice as fast. Most ratios have such a form."""
    shift = min(8 - math.frexp(ratio)[1], 15)
    nearest, lowest = round(ratio * 2 ** (8 + shift)), code_limits(codes.dtype)[0]
    # A code becomes the upper byte of a word. The lower byte fine-tunes the intercept.
    x, lower = (codes.astype(np.int64) - lowest) << 8, np.arange(256)
    for slope in range(max(nearest - 3, 0), min(nearest + 4, 2**16)):
        intercepts = _intercepts(x, table, slope, 16 + shift)
        terms = (intercepts.stop - 1 - lower * slope) >> 16
        wholes, fractions = terms >> shift, terms % 2**shift
        fits = ((0xFF00 + lower) * slope >> 16) + fractions < 2**16
        for n in np.flatnonzero(fits & (lower * slope + (terms << 16) >= intercepts.start)):
            operands = (
                setting(lower[n], UINT8),
                *(setting(value, UINT16) for value in (slope, fractions[n], shift)),
                setting(wholes[n], INT16),
            )
            return lambda code: (code.bits_as(UINT8) ^ -lowest).apply(
                "rescale_to_byte", *operands, dtype=table.dtype
            )
    return None
