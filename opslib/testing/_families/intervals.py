"""How far an output may be from the reference's.

A float result is allowed an error before its activation, and another for the activation. The
interval that remains is rounded to the output's type, so float16 gets no allowance of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opslib import ops, reference
from opslib._core.arrays import Array
from opslib._core.tensor_info import kind_of
from opslib.ops.elementwise import Fused, clamp_range, fused_form
from opslib.reference._values import Value
from opslib.reference.elementwise import activate
from .._case import Case, tolerance_for

EPSILON = 2.0**-23
FUNCTION_ERROR = 2e-5
NEGLIGIBLE = 1e-30

_EXACT_FUNCTIONS = ("neg", "sign", "floor", "ceil", "round")
_TROUGHS = {"gelu": -0.7517915, "gelu_tanh": -0.7524614, "hard_swish": -1.5, "swish": -1.2784645}


class Interval(NamedTuple):
    low: Array
    high: Array
    # Where NaN is right although the reference is a number, or the other way round.
    undecided: Array | bool = False


def within(case: Case, slot: str, error: Array | float) -> Interval:
    """The reference, give or take ``error`` and a float's rounding to its type."""
    expected = case.expected[slot]
    exact = expected.astype(np.float64)
    if kind_of(expected.dtype) != "f":
        return Interval(exact - error, exact + error)
    error = error + np.nan_to_num(np.abs(np.spacing(expected)).astype(np.float64), posinf=0)
    return Interval(exact - error, exact + error)


def activated(exact: Array, error: Array | float, fused: Fused, case: Case) -> Interval:
    """The results if the activation's argument is within ``error`` of ``exact``.

    Without an activation, that is ``exact`` give or take ``error``. Unlike `within`, it rounds the
    ends to the output's type, so float16 gets no allowance of its own.
    """
    error = np.where(np.isfinite(exact), error, 0)
    op = fused_form(fused) or ops.Activation()
    # A function such as abs or gelu turns at a point that may lie between the ends.
    shifts = -error, 0, error, np.clip(_turning_point(op) - np.nan_to_num(exact), -error, error)
    # Adding an error of zero would lose the sign of -0.
    arguments = (np.where(error > 0, exact + shift, exact) for shift in shifts)
    results = np.array([activate(x, fused) for x in arguments])
    low, high = np.fmin.reduce(results), np.fmax.reduce(results)
    nans = np.isnan(results)
    undecided = nans.any(axis=0) & ~nans.all(axis=0)
    if op.function in ("sin", "cos"):
        # A peak may lie between the ends, so the bounds come from the slope, which is at most 1.
        low, high = np.maximum(results[1] - error, -1), np.minimum(results[1] + error, 1)
    if op.function in ("reciprocal", "rsqrt") and not isinstance(case.op, ops.Activation):
        undecided = undecided | (np.abs(exact) <= error)
    if clamp_range(op) is None and op.function not in _EXACT_FUNCTIONS:
        # Only alpha * x + beta can cancel.
        cancels = op.function in ("linear", "hard_sigmoid")
        floor = NEGLIGIBLE + (2 * EPSILON * abs(op.beta or 0) if cancels else 0)
        low = np.where(np.isfinite(low), low - FUNCTION_ERROR * np.abs(low) - floor, low)
        high = np.where(np.isfinite(high), high + FUNCTION_ERROR * np.abs(high) + floor, high)
    dtype = case.infos["dst"].dtype
    return Interval(low.astype(dtype), high.astype(dtype), undecided)


def _turning_point(op: ops.Activation) -> float:
    if op.function == "swish" and op.alpha:
        return _TROUGHS["swish"] / op.alpha
    return _TROUGHS.get(str(op.function), 0)


def in_float32(case: Case, change: Callable[[Array], Array] = np.asarray, **settings: Any) -> Array:
    """A float case's reference without its activation, as if its tensors were all float32."""
    if hasattr(case.op, "activation"):
        settings["activation"] = None
    inputs = {slot: np.asarray(change(x.astype(np.float32))) for slot, x in case.inputs.items()}
    return reference.run(replace(case.op, **settings), inputs)["dst"].astype(np.float64)


def magnitude(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)


def real_magnitude(case: Case, slot: str) -> Array:
    return magnitude(Value(case.inputs[slot], case.infos[slot]).real)


def is_float(case: Case) -> bool:
    return kind_of(case.infos["dst"].dtype) == "f"


def one_step_if_quantized(case: Case) -> Interval | None:
    return within(case, "dst", 1) if case.infos["dst"].quantization else None


Tolerance = Callable[[Case, str], Interval | None]


def float_tolerance_for(*kinds: type[ops.Operator]) -> Callable[[Tolerance], Tolerance]:
    """As `tolerance_for`, for a float ``dst``. A quantized one may be off by one step."""

    def register(of_floats: Tolerance) -> Tolerance:
        @tolerance_for(*kinds)
        def tolerance(case: Case, slot: str) -> Interval | None:
            return of_floats(case, slot) if is_float(case) else one_step_if_quantized(case)

        return tolerance

    return register
