"""Tolerances of element-wise operators."""

import numpy as np

from ... import ops
from .._case import Case
from .common import EPSILON, Interval, activated, in_float32, is_float, one_step_if_quantized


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
    return activated(exact, 3 * EPSILON * np.abs(exact), case.op.activation, case)
