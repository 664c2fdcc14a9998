"""The activation functions, in forms that neither overflow nor cancel.

The primitives named ``*_nonpositive`` take only arguments up to zero, which makes them cheap.
Beyond that they give some value, and do no harm.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opslib._core.tensor_info import FLOAT32, INT32
from opslib.ops._tracing import ARITHMETIC, Traced
from opslib.ops.elementwise import PARAMETERS, Fused, clamp_range, fused_form, settings_of
from . import trigonometry
from .tracing import (
    RELATIONS,
    Expr,
    at_least,
    at_most,
    clamp,
    fitted,
    literal,
    polynomial,
    setting,
    where,
)

# The primitive "gaussian" is this times e^(-x / 2), for x up to 176.1. The factor gives a CPU's
# polynomial a leading 1, which saves a multiplication.
GAUSSIAN_GAIN = 104.49202
# Minimax fits for relative error, which is noted beside each.
# P(Z > x) e^(x^2 / 2) over `GAUSSIAN_GAIN`, as a quotient, for x <= 13.3: 3.6e-7.
_TAIL_ABOVE = (29.649467, 21.3841, 7.0419936, 1)
_TAIL_BELOW = (6196.272, 9412.74, 5884.678, 1843.1274, 261.95657)
# erf(x) / x as a quotient, in x^2, for x <= 4: 2.5e-8.
_ERF_ABOVE = (1.1283791, 0.19354552, 0.05310182, 0.0038833679, 0.0002845671, 1.9867869e-06)
_ERF_BELOW = (1, 0.50485784, 0.1153502, 0.015207297, 0.0011855783, 3.7420286e-05)


def _bits_at_most(x: Expr, high: float) -> Expr:
    """`at_most` on integer units, which leaves the multipliers free. ``high`` is not negative.

    NaN may not stay NaN.
    """
    return at_most(x.bits_as(INT32), int(np.float32(high).view(INT32))).bits_as(FLOAT32)


def _hard_swish(x: Expr) -> Expr:
    gate = at_least(_bits_at_most(x + 3, 6).bits_as(INT32), 0).bits_as(FLOAT32)
    return fitted("hard_swish", x, x * (gate * (1 / 6)))


def _logistic(x: Expr) -> Expr:
    return 1 / (-x).apply("one_plus_exp")


def _softplus(x: Expr) -> Expr:
    return at_least(x, 0) + (-abs(x)).apply("exp_nonpositive").apply("log1p_unit")


def _erf(x: Expr) -> Expr:
    size, square = abs(x), x * x
    fit = size * (polynomial(square, _ERF_ABOVE) / polynomial(square, _ERF_BELOW))
    # From 3.92 on, the nearest float32 is 1.
    return fitted("erf", x, where(size > 3.92, 1, at_most(fit, 1)).apply("copy_sign", x))


def _gelu(x: Expr) -> Expr:
    """``relu(x) - |x| P(Z > |x|)``, which keeps its relative accuracy in the negative tail."""
    # At this size the density has become exactly zero.
    size = _bits_at_most(abs(x), 13.27)
    density = (size * size).apply("gaussian")
    ratio = (polynomial(size, _TAIL_ABOVE) * -size).apply(
        "near_divide", polynomial(size, _TAIL_BELOW)
    )
    # Unlike a maximum, this makes NaN of -inf, as the product x P(Z < x) does.
    relu = x - _bits_at_most(x, 0)
    return fitted("gelu", x, density.apply("multiply_add", ratio, relu))


def _gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is logistic(2u), which keeps its accuracy where tanh nears -1.
    gain = 2 * math.sqrt(2 / math.pi)
    return x * _logistic(x * (gain + gain * 0.044715 * (x * x)))


_PRIMITIVES = ("sqrt", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "sin", "cos")
_FUNCTIONS: dict[object, Callable[..., Expr]] = {
    "linear": lambda x, alpha, beta: x.apply("multiply_add", alpha, beta),
    "leaky_relu": lambda x, alpha: where(x > 0, x, alpha * x),
    "softplus": _softplus,
    "elu": lambda x, alpha: where(x < 0, alpha * x.apply("expm1_nonpositive"), x),
    "logistic": _logistic,
    "tanh": lambda x, alpha, beta: alpha * (beta * x).apply("tanh"),
    "hard_swish": _hard_swish,
    "swish": lambda x, alpha: x * _logistic(alpha * x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "abs": abs,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "neg": lambda x: -x,
    "sign": lambda x: where(abs(x) > 0, literal(1, x.dtype).apply("copy_sign", x), x),
    "erf": _erf,
    **trigonometry.FUNCTIONS,
    "hard_sigmoid": lambda x, alpha, beta: clamp(x.apply("multiply_add", alpha, beta), 0, 1),
}


def _primitive(name: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: a.apply(name, b)


# What a user's function is made of, besides activations.
_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{name: _primitive(name) for name in (*ARITHMETIC, "and", "or", "xor")},
    **RELATIONS,
    "not": Expr.__invert__,
    "where": where,
}


def replayed(function: Traced, elements: Sequence[Expr]) -> Expr:
    """A user's function of float32 elements."""
    return function.evaluate(elements, _OPERATIONS, activate, lambda n: literal(n, FLOAT32))


def activate(x: Expr, fused: Fused) -> Expr:
    """The activation of a float32 element."""
    if (bounds := clamp_range(fused)) is not None:
        low, high = bounds
        x = x if low == -math.inf else at_least(x, setting(low, FLOAT32))
        return x if high == math.inf else at_most(x, setting(high, FLOAT32))
    activation = fused_form(fused)
    assert activation is not None
    if isinstance(activation.function, Traced):
        return replayed(activation.function, [x])
    if activation.function in _PRIMITIVES:
        return x.apply(str(activation.function))
    defaults = PARAMETERS.get(activation.function, {})
    # As a literal, a default factor of one costs nothing.
    settings = {
        name: (literal if value == defaults[name] else setting)(value, FLOAT32)
        for name, value in settings_of(activation).items()
    }
    return _FUNCTIONS[activation.function](x, **settings)
