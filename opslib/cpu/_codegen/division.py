"""Exact quotients and remainders, for which no vector unit has an instruction."""

from opslib._core.tensor_info import FLOAT32, FLOAT64, INT64
from .control import Var, loop_while
from .session import builder
from .values import Vec, maximum, unify, where

_FRACTION_BITS = 2**52 - 1


def quotient(a: Vec, b: Vec) -> Vec:
    """Divides integers, rounding toward zero. ``b`` is neither 0 nor -1."""
    a, b = unify(a, b)
    if a.dtype.itemsize == 8:
        return a.like(builder().sdiv(a.ir, b.ir)) if a.dtype == INT64 else a // b
    # A float that holds both with bits to spare never rounds their quotient up to an integer.
    real = FLOAT64 if a.dtype.itemsize == 4 else FLOAT32
    return (a.to(real) / b.to(real)).to(a.dtype)


def remainder(a: Vec, b: Vec) -> Vec:
    """C's ``fmodf``: a long division, in digits so short that float64 makes no error."""
    a, b = unify(a, b)
    is_defined = (abs(a) < float("inf")) & (abs(b) > 0)
    rest, divisor = Var(where(is_defined, abs(a), float("nan")).to(FLOAT64)), abs(b).to(FLOAT64)
    fraction = divisor.bits_as(INT64) & _FRACTION_BITS
    with loop_while(lambda: (rest.value >= divisor).any()):
        x = rest.value
        exponent = (x * 2.0**-27).bits_as(INT64) & ~_FRACTION_BITS
        multiple = maximum((exponent | fraction).bits_as(FLOAT64), divisor)
        rest.value = where(x >= divisor, x - (x / multiple).intrinsic("floor") * multiple, x)
    return rest.value.to(FLOAT32).intrinsic("copysign", a)
