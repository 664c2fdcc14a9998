"""Recognises functions, such as GELU, that exporters write out in elementary operators."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from opslib import ops
from opslib._core.arguments import FLOAT32_MAX
from opslib._core.sizes import require_fixed
from opslib._core.tensor_info import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from .._ir.forms import activate, repeated, through_nhwc
from .._ir.values import Value, apply
from .rewriting import UsedOnce

# Exporters round their constants, some to five digits.
_TOLERANCES = {FLOAT32: 2e-5, FLOAT16: 2e-3, BFLOAT16: 8e-3}
_MAX_DEPTH = 6

_GELU_CUBIC = [math.sqrt(2 / math.pi) * coefficient for coefficient in (0, 1, 0, 0.044715)]


def number_in(value: Value) -> float | None:
    is_number = value.is_constant and value.info.size == 1 and value.dtype in FLOATS
    return float(value.data.item()) if is_number else None


def operands_of(value: Value, kind: str) -> list[Value]:
    inputs = value.made_by(ops.Binary, kind=kind, activation=None)
    return [inputs["lhs"], inputs["rhs"]] if inputs and value.dtype in FLOATS else []


def _argument(value: Value | None, function: str) -> Value | None:
    plain = value is not None and value.node.op == ops.Activation(function)  # type: ignore[arg-type]
    return value.node.inputs["src"] if value is not None and plain else None


def _split_number(value: Value | None, kind: str) -> tuple[Value | None, float]:
    """Returns (other operand, number) if ``value`` is this Binary with a constant scalar."""
    operands = operands_of(value, kind) if value else []
    for other, candidate in zip(operands, operands[::-1], strict=True):
        if (number := number_in(candidate)) is not None:
            return other, number
    return None, math.nan


def simplify_power(value: Value, used_once: UsedOnce) -> Value | None:
    if not (operands := operands_of(value, "pow")) or operands[0].shape != value.shape:
        return None
    base, exponent = operands[0], number_in(operands[1])
    # In float16 the square would be rounded on the way to the cube.
    if exponent == 3 and base.dtype == FLOAT32:
        return activate("square", base) * base
    return activate("square", base) if exponent == 2 else None


def factors_of(value: Value, depth: int = _MAX_DEPTH) -> tuple[float, list[Value]]:
    """Splits a product into a constant coefficient and its other factors."""
    if (number := number_in(value)) is not None:
        return number, []
    if depth and (operands := operands_of(value, "mul")):
        (a, first), (b, second) = (factors_of(x, depth - 1) for x in operands)
        return a * b, first + second
    if depth and (operands := operands_of(value, "div")) and (divisor := number_in(operands[1])):
        number, rest = factors_of(operands[0], depth - 1)
        return number / divisor, rest
    return 1, [value]


def _polynomial(value: Value, x: Value, depth: int = _MAX_DEPTH) -> Polynomial:
    """Expresses ``value`` as a polynomial in ``x``. If it is not one, coefficients are NaN."""
    if value == x or not depth:
        return Polynomial([0, 1] if value == x else [math.nan])
    if base := _argument(value, "square"):
        return _polynomial(base, x, depth - 1) ** 2
    if (operands := operands_of(value, "pow")) and number_in(operands[1]) == 3:
        return _polynomial(operands[0], x, depth - 1) ** 3
    if terms := operands_of(value, "add"):
        return _polynomial(terms[0], x, depth - 1) + _polynomial(terms[1], x, depth - 1)
    number, factors = factors_of(value)
    if factors == [value]:
        return Polynomial([math.nan])
    return math.prod((_polynomial(y, x, depth - 1) for y in factors), start=Polynomial([number]))


def _is_polynomial(value: Value | None, x: Value, coefficients: Sequence[float]) -> bool:
    found = list(_polynomial(value, x).coef) if value else []
    has_same_degree = len(found) == len(coefficients)
    return has_same_degree and np.allclose(found, coefficients, _TOLERANCES[x.dtype], atol=0)


def recognise_gated_activation(value: Value, used_once: UsedOnce) -> Value | None:
    """Recognises both GELUs and swish: ``x`` times a function of ``x``, in any order."""
    number, factors = factors_of(value)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if x.info != value.info:
            continue
        if number == 1 and (argument := _argument(gate, "logistic")):
            gain, rest = factors_of(argument)
            if rest == [x] and 1 / FLOAT32_MAX < abs(gain) <= FLOAT32_MAX:
                return activate("swish", x, alpha=gain)
        curve, term = _split_number(gate, "add")
        if (number, term) == (0.5, 1):
            if _is_polynomial(_argument(curve, "erf"), x, [0, math.sqrt(0.5)]):
                return activate("gelu", x)
            if _is_polynomial(_argument(curve, "tanh"), x, _GELU_CUBIC):
                return activate("gelu_tanh", x)
    return None


def _reduction(value: Value | None, kind: str) -> tuple[Value | None, list[int]]:
    """Returns the input and the axes, if ``value`` is a reduction of this kind with keepdims."""
    if value is None or not (inputs := value.made_by(ops.Reduce, kind=kind, keepdims=True)):
        return None, []
    op: Any = value.node.op
    return inputs["src"], sorted(op._folded_axes(inputs["src"].info))


def _match_division_by_root(value: Value) -> tuple[Value | None, Value | None]:
    """Returns ``a`` and ``b`` if the value is ``a / sqrt(b)``."""
    if operands := operands_of(value, "div"):
        return operands[0], _argument(operands[1], "sqrt")
    operands = operands_of(value, "mul")
    for top, factor in zip(operands, operands[::-1], strict=True):
        reciprocal = _argument(factor, "reciprocal")
        if (ratio := operands_of(factor, "div")) and number_in(ratio[0]) == 1:
            reciprocal = ratio[1]
        if under := _argument(factor, "rsqrt") or _argument(reciprocal, "sqrt"):
            return top, under
    return None, None


def recognise_layer_norm(value: Value, used_once: UsedOnce) -> Value | None:
    """Recognises ``d / sqrt(mean(d^2) + epsilon)``, where ``d`` may be ``x - mean(x)``."""
    deviation, under_root = _match_division_by_root(value)
    variance, epsilon = _split_number(under_root, "add")
    squares, axes = _reduction(variance, "mean")
    if deviation is None or squares is None or deviation.info != value.info:
        return None
    if not axes or axes != [*range(axis := axes[0], squares.ndim)] or not 0 < epsilon < math.inf:
        return None
    if _argument(squares, "square") != deviation and factors_of(squares) != (1, [deviation] * 2):
        return None
    require_fixed(value.shape[axis:])
    x, mean = operands_of(deviation, "sub") or (deviation, None)
    centers = _reduction(mean, "mean") == (x, axes)
    return apply(ops.LayerNorm(axis, epsilon=epsilon, center=centers), x if centers else deviation)


def recognise_softmax(value: Value, used_once: UsedOnce) -> Value | None:
    """Recognises ``exp(d) / sum(exp(d))`` and ``d - log(sum(exp(d)))``, for ``d = x - max(x)``."""
    is_log = bool(operands_of(value, "sub"))
    if not (operands := operands_of(value, "sub" if is_log else "div")):
        return None
    first, second = operands
    weights, axes = _reduction(_argument(second, "log") if is_log else second, "sum")
    shifted = _argument(weights, "exp")
    if shifted is None or len(axes) != 1 or first != (shifted if is_log else weights):
        return None
    x, peak = operands_of(shifted, "sub") or (shifted, None)
    is_shifted = _reduction(peak, "max") == (x, axes)
    return apply(ops.Softmax(axes[0], log=is_log), x) if is_shifted else None


def recognise_group_norm(value: Value, used_once: UsedOnce) -> Value | None:
    """Recognises PyTorch's group norm: an instance norm of a reshape to (batch, groups, rest)."""
    norm = value.made_by(ops.Reshape).get("src")
    inputs = norm.made_by(ops.GroupNorm, groups=None, layout="nchw") if norm else {}
    if not norm or not inputs or (x := inputs["src"].made_by(ops.Reshape).get("src")) is None:
        return None
    images, groups, *_ = norm.shape
    if x.shape != value.shape or x.ndim != 4 or x.shape[0] != images or not x.info.size:
        return None
    if x.shape[1] % groups:
        return None
    channels = x.shape[1] // groups
    vectors = {slot: repeated(v, channels) for slot, v in inputs.items() if slot != "src"}
    op = replace(norm.node.op, groups=groups, layout="nhwc")  # type: ignore[type-var]
    return through_nhwc(partial(apply, op, **vectors), x)  # type: ignore[arg-type]
