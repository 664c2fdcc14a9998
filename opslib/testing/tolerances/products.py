"""Tolerances of convolution and matrix products."""

import math

import numpy as np

from ... import ops, reference
from ..._arrays import Array
from ...ops._products import WINOGRAD_CHANNELS
from ...ops._rules import channels_last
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
    sizes = in_float32(case, magnitude)
    error = max(terms, 32) * EPSILON * sizes
    if _may_use_winograd(case) and (finite := sizes[np.isfinite(sizes)]).size:
        # Rounding follows the largest values in a patch, up to what the guard lets through.
        nearby = max(terms, 32) * EPSILON * _largest_in_a_patch(sizes, case)
        error = np.fmin(nearby, error + 1e-4 * np.fmax(sizes, np.median(finite)))
    return activated(in_float32(case), error, fused, case)


def _may_use_winograd(case: Case) -> bool:
    op = case.op
    if not isinstance(op, ops.Conv2d) or (op.stride, op.dilation, op.groups) != ((1, 1), (1, 1), 1):
        return False
    filters, *window, channels = channels_last(case.infos["weights"].shape, op.layout)
    return window == [3, 3] and min(filters, channels) >= WINOGRAD_CHANNELS


def _largest_in_a_patch(values: Array, case: Case) -> Array:
    """Outputs that are up to three cells apart can be computed together."""
    assert isinstance(case.op, ops.Conv2d)
    nearby = ops.Pool2d("max", size=7, stride=1, padding=3, layout=case.op.layout)
    return reference.run(nearby, {"src": values.astype(np.float32)})["dst"]
