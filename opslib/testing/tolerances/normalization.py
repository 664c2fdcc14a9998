"""Tolerances of the normalizations and of running sums."""

import numpy as np

from ..._arrays import Array
from ...ops._rules import channels_last
from ...ops.normalization import BatchNorm, GroupNorm, LayerNorm, LocalResponseNorm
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


def _size_of(case: Case, slot: str, default: float) -> Array | float:
    """The magnitudes of some weights, in a shape that broadcasts against the output."""
    if slot not in case.inputs:
        return default
    sizes = magnitude(case.inputs[slot].astype(np.float64))
    is_planar = getattr(case.op, "layout", None) == "nchw"
    return sizes.reshape(sizes.shape + (1,) * (case.infos["src"].ndim - 2)) if is_planar else sizes


def standardized(case: Case, slot: str) -> Interval | None:
    """The mean is off by a fraction of the deviation, which the scale turns into its own size."""
    assert isinstance(case.op, LayerNorm | GroupNorm)
    exact, bias = in_float32(case), _size_of(case, "bias", 0)
    shift = _size_of(case, "scale", 1) * getattr(case.op, "center", True)
    error = FUNCTION_ERROR * (magnitude(exact) + bias + shift) + NEGLIGIBLE
    return activated(exact, error, None, case)


def batch_norm(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, BatchNorm)
    exact = in_float32(case)
    error = 8 * EPSILON * (magnitude(exact) + _size_of(case, "bias", 0)) + NEGLIGIBLE
    return activated(exact, error, case.op.activation, case)


def l2_normalize(case: Case, slot: str) -> Interval | None:
    if not is_float(case):
        return one_step_if_quantized(case)
    exact = in_float32(case)
    return activated(exact, 32 * EPSILON * magnitude(exact) + NEGLIGIBLE, None, case)


def local_response_norm(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, LocalResponseNorm)
    terms = min(case.op.size, channels_last(case.infos["src"].shape, case.op.layout)[-1])
    relative = FUNCTION_ERROR + terms * EPSILON * abs(case.op.beta)
    exact = in_float32(case)
    return activated(exact, relative * magnitude(exact) + NEGLIGIBLE, None, case)


def cumsum(case: Case, slot: str) -> Interval | None:
    if not is_float(case):
        return None
    error = 32 * EPSILON * in_float32(case, magnitude) + NEGLIGIBLE
    return activated(in_float32(case), error, None, case)
