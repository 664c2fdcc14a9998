"""The activation functions, in forms that neither overflow nor cancel.

The primitives named ``*_nonpositive`` take only arguments up to zero, which makes them cheap.
Beyond that they give some value, and do no harm.
"""

import math
from collections.abc import Callable

from .._tensor_info import FLOAT32
from ..ops.activation import PARAMETERS, Fused, clamp_range, fused_form, settings_of
from .formula import Expr, at_least, at_most, clamp, literal, setting, where


def _logistic(x: Expr) -> Expr:
    decay = (-abs(x)).apply("exp_nonpositive")
    return where(x < 0, decay, 1) / (1 + decay)


def _softplus(x: Expr) -> Expr:
    return at_least(x, 0) + (-abs(x)).apply("exp_nonpositive").apply("log1p_unit")


def _gelu(x: Expr) -> Expr:
    tail = abs(x).apply("normal_tail")
    return x * where(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is logistic(2u), which keeps its accuracy where tanh nears -1.
    gain = 2 * math.sqrt(2 / math.pi)
    return x * _logistic(x * (gain + gain * 0.044715 * (x * x)))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "linear": lambda x, alpha, beta: x.apply("multiply_add", alpha, beta),
    "leaky_relu": lambda x, alpha: where(x > 0, x, alpha * x),
    "softplus": _softplus,
    "elu": lambda x, alpha: where(x < 0, alpha * x.apply("expm1_nonpositive"), x),
    "logistic": _logistic,
    "tanh": lambda x, alpha, beta: alpha * (beta * x).apply("tanh"),
    "hard_swish": lambda x: x * (clamp(x + 3, 0, 6) * (1 / 6)),
    "swish": lambda x, alpha: x * _logistic(alpha * x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "abs": abs,
    "square": lambda x: x * x,
    "sqrt": lambda x: x.apply("sqrt"),
}


def activate(x: Expr, fused: Fused) -> Expr:
    """The activation of a float32 element."""
    if (bounds := clamp_range(fused)) is not None:
        low, high = bounds
        x = x if low == -math.inf else at_least(x, setting(low, FLOAT32))
        return x if high == math.inf else at_most(x, setting(high, FLOAT32))
    activation = fused_form(fused)
    assert activation is not None
    defaults = PARAMETERS.get(activation.function, {})
    # As a literal, a default factor of one costs nothing.
    settings = {
        name: (literal if value == defaults[name] else setting)(value, FLOAT32)
        for name, value in settings_of(activation).items()
    }
    return _FUNCTIONS[activation.function](x, **settings)
