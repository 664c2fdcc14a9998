"""The rules for softmax and the normalizations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arguments import FLOAT32_MAX
from opslib._core.sizes import require_fixed, varies
from opslib._core.tensor_info import FLOAT32, FLOAT64, INT32, INT64, TensorInfo, scales
from opslib.ops._checks import channel_axis_of, channels_last
from opslib.ops.elementwise import Fused
from ..ir.formulas.quantization import centered, stored_value
from ..ir.formulas.tracing import Expr, at_least, clamp, literal, setting, trace, where
from ..ir.plan import Plan
from ..ir.strides import as_lines
from ..ir.tasks.elementwise import Map
from ..ir.tasks.normalization import (
    Coefficients,
    GroupStatistics,
    Response,
    Softmax,
    Standardization,
    Statistics,
    unit_of,
)
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for


@rule_for(ops.Softmax)
def lower_softmax(plan: Plan[Any], op: ops.Softmax, src: Tensor, dst: Tensor) -> None:
    shape = as_lines(src.shape, op.axis)
    # Softmax depends only on differences, so the zero point cancels and the scale joins beta.
    beta = float(np.clip(op.beta * float(scales(src.info)), 2.0**-126, FLOAT32_MAX))
    finish = trace(lambda result: stored_value(result, dst.info), FLOAT32)
    plan.add(Softmax(src.viewed(shape), dst.viewed(shape), beta, op.log, finish))


def _widened(plan: Plan[Any], weights: Tensor, shape: Sequence[int]) -> Tensor:
    """The weights as float32, broadcast to ``shape``."""
    if weights.dtype == FLOAT32 and weights.info.size == math.prod(shape):
        return weights.viewed(shape)
    wide = temporary(TensorInfo(shape, FLOAT32))
    source = weights.viewed(weights.shape[-len(shape) :])
    with plan.packing():
        plan.add(Map(trace(lambda x: x.to(FLOAT32), weights.dtype), (source,), wide))
    return wide


def _reciprocal(x: Expr) -> Expr:
    return literal(1, x.dtype) / x


def _deviation(variance: Expr, epsilon: float) -> Expr:
    return (variance + setting(epsilon, variance.dtype)).apply("sqrt")


def _by_variance(src: Tensor, terms: int, epsilon: float, *, center: bool = True) -> Statistics:
    def factor(squares: Expr) -> Expr:
        share = 1 / setting(terms, FLOAT64) if varies(terms) else setting(1 / terms, FLOAT64)
        return _reciprocal(_deviation(squares * share, epsilon))

    return Statistics(trace(lambda x: x.to(FLOAT32), src.dtype), center, trace(factor, FLOAT64))


def _standardize(
    plan: Plan[Any],
    src: Tensor,
    dst: Tensor,
    lines: Sequence[int],
    statistics: Statistics,
    weights: Mapping[str, Tensor],
) -> None:
    finish = trace(lambda result: stored_value(result, dst.info), FLOAT32)
    sources, scale, bias = (src.viewed(lines),), weights.get("scale"), weights.get("bias")
    plan.add(Standardization(sources, dst.viewed(lines), statistics, finish, scale, bias))


@rule_for(ops.LayerNorm)
def lower_layer_norm(
    plan: Plan[Any], op: ops.LayerNorm, src: Tensor, dst: Tensor, **weights: Tensor
) -> None:
    normalized = src.shape[op.axis :]
    length = math.prod(normalized)
    require_fixed(length)
    rows = {s: _widened(plan, x, normalized).viewed((1, length)) for s, x in weights.items()}
    statistics = _by_variance(src, length, op.epsilon, center=op.center)
    _standardize(plan, src, dst, (src.info.size // length, length, 1), statistics, rows)


@rule_for(ops.L2Normalize)
def lower_l2_normalize(plan: Plan[Any], op: ops.L2Normalize, src: Tensor, dst: Tensor) -> None:
    # The quantization scale cancels in the quotient, so only epsilon has to be rescaled.
    def load(x: Expr) -> Expr:
        return (centered(x, src.info) if src.info.quantization else x).to(FLOAT32)

    def factor(squares: Expr) -> Expr:
        least = setting(op.epsilon / float(scales(src.info)), FLOAT64)
        inverse = _reciprocal(at_least(squares.apply("sqrt"), least))
        # An infinite factor would turn a vector of zeros into NaN.
        return where(squares.eq(0), 0, inverse)

    statistics = Statistics(trace(load, src.dtype), False, trace(factor, FLOAT64))
    _standardize(plan, src, dst, as_lines(src.shape, op.axis), statistics, {})


# A longer group would leave the cache between two passes, and is better shared among threads.
_LONGEST_FUSED_GROUP = 2**16


@rule_for(ops.GroupNorm)
def lower_group_norm(
    plan: Plan[Any], op: ops.GroupNorm, src: Tensor, dst: Tensor, **weights: Tensor
) -> None:
    images, *plane, channels = channels_last(src.shape, op.layout)
    require_fixed(channels)
    cells, groups = math.prod(plane), op.groups or channels
    width = channels // groups
    statistics = _by_variance(src, width * cells, op.epsilon)
    weights = {s: _widened(plan, x, (channels,)) for s, x in weights.items()}
    is_planar = op.layout == "nchw" or cells == 1
    if is_planar and not varies(cells) and width * cells <= _LONGEST_FUSED_GROUP:
        rows = {slot: x.viewed((groups, width)) for slot, x in weights.items()}
        _standardize(plan, src, dst, (images * groups, width * cells, 1), statistics, rows)
        return

    outer, inner = (images * channels, 1) if is_planar else (images, channels)
    src, dst = (x.viewed((outer, cells, inner)) for x in (src, dst))
    found = Coefficients(*(temporary(TensorInfo((outer, 1, inner), FLOAT32)) for _ in range(4)))
    scale, bias = weights.get("scale"), weights.get("bias")
    plan.add(GroupStatistics(src, found, statistics, channels, width, scale, bias))
    plan.add(_rescaling(src, found, dst))


@rule_for(ops.BatchNorm)
def lower_batch_norm(
    plan: Plan[Any], op: ops.BatchNorm, src: Tensor, dst: Tensor, mean: Tensor, **weights: Tensor
) -> None:
    lines = as_lines(src.shape, channel_axis_of(op.layout))
    column = lines[1], 1

    def coefficient(row: Expr, mean: Expr, variance: Expr, scale: Expr | None = None) -> Expr:
        mean, deviation = mean.to(FLOAT64), _deviation(variance.to(FLOAT64), op.epsilon)
        gain = _reciprocal(deviation) if scale is None else scale.to(FLOAT64) / deviation
        unit = unit_of(mean, gain).to(FLOAT64)
        # A gain that became infinite would turn an element that equals the mean into NaN.
        gain = where(abs(gain) < math.inf, clamp(gain / unit, -FLOAT32_MAX, FLOAT32_MAX), gain)
        return where(row.eq(0), unit, where(row.eq(1), -mean * unit, gain)).to(FLOAT32)

    # One step fills the rows of units, origins and gains.
    table, rows = temporary(TensorInfo((3, *column), FLOAT32)), np.arange(3, dtype=INT32)
    given = mean, *(weights[slot] for slot in ("variance", "scale") if slot in weights)
    formula = trace(coefficient, INT32, *(x.dtype for x in given))
    with plan.packing():
        plan.add(Map(formula, (rows.reshape(3, 1, 1), *(x.viewed(column) for x in given)), table))
    coefficients = [table.viewed(column).shifted(row * lines[1]) for row in range(3)]
    if "bias" in weights:
        coefficients.append(_widened(plan, weights["bias"].viewed(column), column))
    plan.add(_rescaling(src.viewed(lines), coefficients, dst.viewed(lines), op.activation))


def _rescaling(
    src: Tensor, coefficients: Sequence[Tensor], dst: Tensor, fused: Fused = None
) -> Map:
    # Folding the mean into the shift would save an operation, but lose precision if it is large.
    def rescale(x: Expr, unit: Expr, origin: Expr, gain: Expr, shift: Expr | None = None) -> Expr:
        x = x.to(FLOAT32).apply("multiply_add", unit, origin)
        result = x * gain if shift is None else x.apply("multiply_add", gain, shift)
        return stored_value(result, dst.info, fused)

    sources = src, *coefficients
    return Map(trace(rescale, *(x.dtype for x in sources)), sources, dst)


@rule_for(ops.LocalResponseNorm)
def lower_local_response_norm(
    plan: Plan[Any], op: ops.LocalResponseNorm, src: Tensor, dst: Tensor
) -> None:
    def finish(x: Expr, squares: Expr) -> Expr:
        alpha, bias = (setting(value, FLOAT32) for value in (op.alpha / op.size, op.bias))
        base = squares.apply("multiply_add", alpha, bias)
        return (x / _power(base, op.beta)).to(dst.dtype)

    def wide_finish(x: Expr, squares: Expr) -> Expr:
        base = squares * setting(op.alpha / op.size, FLOAT64) + setting(op.bias, FLOAT64)
        return (x.to(FLOAT64) / _wide_power(base, op.beta)).to(FLOAT32).to(dst.dtype)

    lines = as_lines(src.shape, channel_axis_of(op.layout))
    require_fixed(lines[1:])
    before, after = (min(reach, lines[1] - 1) for reach in ((op.size - 1) // 2, op.size // 2))
    quick, wide = trace(finish, FLOAT32, FLOAT32), trace(wide_finish, FLOAT32, FLOAT64)
    src, dst = src.viewed(lines), dst.viewed(lines)
    plan.add(Response(src, dst, before, after, quick, _safe_squares(op), wide))


def _safe_squares(op: ops.LocalResponseNorm) -> tuple[float, float]:
    """The sums of squares for which the base and its power are normal float32 numbers."""
    alpha, bias, none = abs(op.alpha) / op.size, abs(op.bias), (math.inf, -1.0)
    largest = 2 ** (120 / max(abs(op.beta), 1))
    # If the base is at least this large, squares that underflow do not affect it.
    least = max(1 / largest, 2.0**-100 * max(alpha, 1))
    if bias > largest or least > largest or 0 < alpha < 2.0**-126:
        return none
    if alpha == 0 or op.alpha * op.bias < 0:
        # Terms of opposite signs are safe for as long as they leave half of the bias.
        most = min(bias / (2 * alpha), FLOAT32_MAX) if alpha else FLOAT32_MAX
        return (0, most) if bias >= 2 * least else none
    lowest = 0 if bias >= least else min(least / alpha, FLOAT32_MAX)
    return lowest, min((largest - bias) / alpha, FLOAT32_MAX)


def _power(base: Expr, exponent: float) -> Expr:
    """Square roots serve for the usual exponents, at a fraction of the cost."""
    root = base.apply("sqrt")
    usual = {1.0: base, 0.5: root, 0.75: root * root.apply("sqrt")}
    return usual.get(exponent, base.apply("power", setting(exponent, FLOAT32)))


def _wide_power(base: Expr, exponent: float) -> Expr:
    """A power with the range of float64 and the precision of float32, from float32 functions."""
    # The base is split into 2 ** whole and a mantissa between the square roots of 1/2 and 2.
    bits = abs(base).bits_as(INT64)
    whole = (bits - int(np.float64(0.5**0.5).view(INT64))) >> 52
    mantissa = (bits - (whole << 52)).bits_as(FLOAT64).to(FLOAT32)
    log2 = whole.to(INT32).to(FLOAT64) + mantissa.apply("log").to(FLOAT64) * (1 / math.log(2))
    # The sign of the base, and a base that is zero, infinite or NaN, are left to the plain power.
    is_regular = (abs(base) > 0) & (abs(base) < math.inf)
    narrow = base.to(FLOAT32)
    sign = where(is_regular, literal(1, FLOAT32).apply("copy_sign", narrow), narrow)
    log2 = where(is_regular, clamp(log2 * setting(exponent, FLOAT64), -400, 400), 0)
    rounded = log2.apply("round")
    fraction = ((log2 - rounded) * math.log(2)).to(FLOAT32).apply("exp")
    fraction *= sign.apply("power", setting(exponent, FLOAT32))
    return fraction.to(FLOAT64) * ((rounded.to(INT32) + 1023).to(INT64) << 52).bits_as(FLOAT64)
