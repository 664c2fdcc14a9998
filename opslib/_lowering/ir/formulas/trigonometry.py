"""The circular and hyperbolic functions that are no primitives, and their inverses."""

import math
from collections.abc import Callable

from .tracing import Expr, polynomial, where

# atan(x) / x, in x^2, for x <= 1: within 1.1e-7.
_ATAN = (
    1,
    -0.33332479,
    0.19975698,
    -0.14050093,
    0.099928615,
    -0.060551487,
    0.024981396,
    -0.0048917113,
)
# From here on, adding 1 to a number changes nothing, and its square may overflow.
_HUGE = 2.0**30


def _atan(x: Expr) -> Expr:
    is_steep = abs(x) > 1
    slope = where(is_steep, 1 / abs(x), abs(x))
    angle = slope * polynomial(slope * slope, _ATAN)
    return where(is_steep, math.pi / 2 - angle, angle).apply("copy_sign", x)


def _sinh(x: Expr) -> Expr:
    """Both this and `_cosh` go by half the argument, so as not to overflow early."""
    rise = (abs(x) * 0.5).apply("expm1")
    root = rise + 1
    twice_sinh = rise + where(rise > _HUGE, 1, rise / root)
    return (twice_sinh * 0.5 * (root + 1 / root)).apply("copy_sign", x)


def _cosh(x: Expr) -> Expr:
    root = (abs(x) * 0.5).apply("exp")
    return root * (root * 0.5) + 0.5 / root / root


def _area(size: Expr, excess: Expr) -> Expr:
    """``log(1 + excess)``, where that sum tends to twice ``size``."""
    logarithm = where(size > _HUGE, size, excess).apply("log1p")
    return where(size > _HUGE, logarithm + math.log(2), logarithm)


def _asinh(x: Expr) -> Expr:
    square = x * x
    return _area(abs(x), abs(x) + square / (1 + (1 + square).apply("sqrt"))).apply("copy_sign", x)


def _atanh(x: Expr) -> Expr:
    return ((2 * abs(x) / (1 - abs(x))).apply("log1p") * 0.5).apply("copy_sign", x)


FUNCTIONS: dict[object, Callable[..., Expr]] = {
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "asin": lambda x: _atan(x / ((1 - x) * (1 + x)).apply("sqrt")),
    "acos": lambda x: 2 * _atan(((1 - x) / (1 + x)).apply("sqrt")),
    "atan": _atan,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": lambda x: _area(x, x - 1 + (x - 1).apply("sqrt") * (x + 1).apply("sqrt")),
    "atanh": _atanh,
}
