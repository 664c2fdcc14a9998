"""Roots, logarithms and powers of integers, without rounding them to float32.

Each result is the exact one with its fraction dropped.
"""

import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32, INT64, kind_of
from opslib._errors import ModelError
from .._ir.forms import (
    activate,
    cast,
    compare,
    reshape,
    select,
    toward_zero,
    unsqueeze,
    wrapping_cast,
)
from .._ir.values import Value, apply, constant

# A function that sums a tensor along the axes of the node that is being converted.
Sum = Callable[[Value], Value]

# A sum whose float32 estimate is below this fits int64.
_SAFE_SUM = 0.99 * 2**63


def _checked(is_exact: Value, x: Value, cause: str) -> Value:
    """Returns ``x``, but fails with ``cause`` if any element of ``is_exact`` is false."""
    failures, message = cast(is_exact.combined("xor", True), INT32), f"{cause} is not supported"
    if failures.is_constant:
        if failures.data.any():
            raise ModelError(message)
        return x
    # Only a gather can fail at run time, so a failure becomes index 1 of a table with one entry.
    # The gather's error quotes the name of its output, which is how the user learns the cause.
    zero = apply(ops.Gather(out_of_range="error"), constant([0], x.dtype), indices=failures)
    zero.node.name = f"an error, because {message}"
    return x + zero


def _square_root(x: Value) -> Value:
    """Takes the root of int64: one Newton step from the float32 root is exact or just above."""
    guess = cast(activate("sqrt", cast(x, FLOAT32)), INT64).combined("max", 1)
    root = (guess + x / guess) / 2
    return root - cast(compare("greater", root, x / root.combined("max", 1)), INT64)


def norm(x: Value, add_up: Sum) -> Value:
    wide = cast(x, INT64)
    root = _square_root(add_up(wide * wide))
    fits = compare("less", add_up(activate("square", cast(x, FLOAT32))), _SAFE_SUM)
    if x.dtype == INT32:
        return select(fits, cast(root, INT32), np.iinfo(INT32).max)
    return cast(_checked(fits, root, "a sum of squares beyond int64 in ReduceL2"), x.dtype)


def log_sum(x: Value, add_up: Sum) -> Value:
    """Finds the logarithm of a sum exactly, by counting the powers of e that the sum reaches."""
    total = add_up(cast(x, INT64))
    if x.dtype.itemsize == 8:
        fits = compare("less", activate("abs", add_up(cast(x, FLOAT32))), _SAFE_SUM)
        total = _checked(fits, total, "a sum beyond int64 in ReduceLogSum")
    powers = constant([math.ceil(Decimal(n).exp()) for n in range(1, 44)], INT64)
    reached = cast(compare("greater_equal", unsqueeze(total, [-1]), powers), INT32)
    return cast(apply(ops.Reduce("sum", axes=-1), reached), x.dtype)


def log_sum_exp(x: Value, peak: Value, add_up: Sum) -> Value:
    # peak - x may overflow a signed type, but its bits are still right as an unsigned number.
    gaps = cast(wrapping_cast(peak - x, f"uint{8 * x.dtype.itemsize}"), FLOAT32)
    excess = activate("log", add_up(activate("exp", activate("neg", gaps))))
    floor = reshape(peak, excess.shape) + cast(excess, x.dtype)
    return toward_zero(floor, constant(x.info.size > peak.info.size))


def power(base: Value, exponent: Value) -> Value:
    """Raises an integer base to an exponent of any type."""
    if exponent.dtype == base.dtype:
        return base.combined("pow", exponent)
    if kind_of(exponent.dtype) != "f":
        # The cast may saturate the exponent, so its parity is restored: it decides a power of -1.
        parity = cast(exponent.combined("and", 1), base.dtype)
        even = cast(exponent, base.dtype).combined("and", -2)
        return base.combined("pow", even.combined("or", parity))
    exponent = cast(exponent, FLOAT32)
    # Clamping keeps the parity, because the bound and every float32 beyond 2**24 are even.
    bounded = activate("clamp", exponent, min=-(2**30), max=2**30)
    result = base.combined("pow", cast(bounded, base.dtype))
    is_whole = compare("equal", activate("floor", exponent), exponent)
    if is_whole.is_constant and is_whole.data.all():
        return result
    if base.is_constant and exponent.is_constant:
        with np.errstate(all="ignore"):
            real = constant(np.float_power(base.data, exponent.data))
        return select(is_whole, result, cast(real, base.dtype))
    result = select(is_whole, result, cast(_square_root(cast(base, INT64)), base.dtype))
    is_exact = is_whole.combined("or", compare("equal", exponent, 0.5))
    return _checked(is_exact, result, "a fractional power of integers, other than 0.5,")
