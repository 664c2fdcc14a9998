"""Tolerances of pooling, reductions and softmax."""

import numpy as np

from ... import ops
from .._case import Case
from .common import (
    EPSILON,
    FUNCTION_ERROR,
    NEGLIGIBLE,
    Interval,
    activated,
    in_float32,
    is_float,
    magnitude,
    one_step_if_quantized,
)


def pool(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Pool2d)
    if not is_float(case):
        return one_step_if_quantized(case)
    error = 0 if case.op.kind == "max" else 32 * EPSILON * in_float32(case, magnitude)
    return activated(in_float32(case), error, case.op.activation, case)


def reduce(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Reduce)
    if not is_float(case) or case.op.kind in ("max", "min"):
        return one_step_if_quantized(case)
    error = 32 * EPSILON * in_float32(case, magnitude) + NEGLIGIBLE
    return activated(in_float32(case), error, None, case)


def softmax(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Softmax)
    if not is_float(case):
        return one_step_if_quantized(case)
    exact = in_float32(case)
    error = FUNCTION_ERROR * (np.abs(exact) + case.op.log) + NEGLIGIBLE
    return activated(exact, error, None, case)
