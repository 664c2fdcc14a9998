"""Tolerances of convolution and matrix products."""

import math

from ... import ops
from ...ops.activation import clamp_range
from .._case import Case
from .common import (
    EPSILON,
    Interval,
    activated,
    in_float32,
    is_float,
    magnitude,
    within,
)


def product(case: Case, slot: str) -> Interval | None:
    fused = getattr(case.op, "activation", None)
    if not is_float(case):
        return None if clamp_range(fused) else within(case, slot, 1)
    if isinstance(case.op, ops.MatMul):
        terms = case.op._operands(case.infos["lhs"], case.infos["rhs"])[0].depth
    else:
        terms = math.prod(case.infos["weights"].shape[1:])
    error = max(terms, 32) * EPSILON * in_float32(case, magnitude)
    return activated(in_float32(case), error, fused, case)
