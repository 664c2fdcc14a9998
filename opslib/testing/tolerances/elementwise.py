"""Tolerances of element-wise operators."""

import numpy as np

from ... import ops
from .._case import Case
from .common import (
    EPSILON,
    NEGLIGIBLE,
    Interval,
    activated,
    in_float32,
    is_float,
    one_step_if_quantized,
)


def activation(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Activation)
    if not is_float(case):
        return one_step_if_quantized(case)
    return activated(case.inputs["src"].astype(np.float64), 0, case.op, case)


def binary(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Binary)
    if not is_float(case):
        return one_step_if_quantized(case)
    exact = in_float32(case)
    # OpenCL allows its pow 16 units in the last place.
    units = {"pow": 16, "mod": 0, "fmod": 0}.get(case.op.kind, 3)
    error = units * EPSILON * np.abs(exact) + NEGLIGIBLE * (case.op.kind == "pow")
    return activated(exact, error, case.op.activation, case)
