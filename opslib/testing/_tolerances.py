"""How far an output may be from the reference's.

A float result is allowed an error before its activation, and another for the activation. The
interval that remains is rounded to the output's type, so float16 gets no allowance of its own.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import ops, reference
from .._arrays import Array, as_array
from .._tensor_info import scales
from ..ops._rules import channels_last
from ..ops.activation import Fused, clamp_range, fused_form
from ..reference.elementwise import activate
from ..reference.values import Value
from ._case import Case

EPSILON = 2.0**-23
FUNCTION_ERROR = 2e-5
NEGLIGIBLE = 1e-30
GRAPH_ERROR = 1e-4


class Interval(NamedTuple):
    low: Array
    high: Array
    # Where NaN is right although the reference is a number, or the other way round.
    undecided: Array | bool = False


# Gives the interval for an output slot, or None if it must equal the reference.
Rule = Callable[[Case, str], Interval | None]


def check_outputs(case: Case, outputs: Mapping[str, Any] | Any) -> None:
    """Asserts that outputs are within tolerance: a mapping by slot, a tuple, or the one tensor."""
    if not isinstance(outputs, Mapping):
        results = outputs if isinstance(outputs, tuple) else (outputs,)
        outputs = dict(zip(case.expected, results, strict=False))
    if outputs.keys() != case.expected.keys():
        raise AssertionError(f"expected the outputs {list(case.expected)}, got {list(outputs)}")
    for slot, expected in case.expected.items():
        actual = as_array(outputs[slot])
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            got = f"{actual.dtype}{list(actual.shape)}"
            raise AssertionError(f"{slot}: expected {case.infos[slot]}, got {got}")
        with np.errstate(all="ignore"):
            interval = RULES.get(type(case.op), lambda case, slot: None)(case, slot)
        right = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        if interval is not None:
            right = (
                right | interval.undecided | (interval.low <= actual) & (actual <= interval.high)
            )
        if not right.all():
            at = tuple(map(int, np.argwhere(~right)[0]))
            raise AssertionError(
                f"{slot}: {np.count_nonzero(~right)} of {actual.size} elements are wrong; "
                f"at {at} expected {expected[at]!s}, got {actual[at]!s}"
            )


def within(case: Case, slot: str, error: Array | float) -> Interval:
    """The reference, give or take ``error`` and a float's rounding to its type."""
    expected = case.expected[slot]
    exact = expected.astype(np.float64)
    if expected.dtype.kind != "f":
        return Interval(exact - error, exact + error)
    error = error + np.nan_to_num(np.abs(np.spacing(expected)).astype(np.float64), posinf=0)
    return Interval(exact - error, exact + error)


def _activated(exact: Array, error: Array | float, fused: Fused, case: Case) -> Interval:
    error = np.where(np.isfinite(exact), error, 0)
    results = np.array([activate(exact + shift, fused) for shift in (-error, 0, error)])
    low, high = np.fmin.reduce(results), np.fmax.reduce(results)
    op = fused_form(fused)
    if op is not None and clamp_range(op) is None:
        # Only alpha * x + beta can cancel.
        floor = NEGLIGIBLE + (2 * EPSILON * abs(op.beta or 0) if op.function == "linear" else 0)
        low = np.where(np.isfinite(low), low - FUNCTION_ERROR * np.abs(low) - floor, low)
        high = np.where(np.isfinite(high), high + FUNCTION_ERROR * np.abs(high) + floor, high)
    dtype, nans = case.infos["dst"].dtype, np.isnan(results)
    return Interval(low.astype(dtype), high.astype(dtype), nans.any(axis=0) & ~nans.all(axis=0))


def _in_float32(
    case: Case, change: Callable[[Array], Array] = np.asarray, **settings: Any
) -> Array:
    """The reference of a float case without its activation, on changed inputs."""
    if hasattr(case.op, "activation"):
        settings["activation"] = None
    inputs = {slot: np.asarray(change(x.astype(np.float32))) for slot, x in case.inputs.items()}
    return reference.run(replace(case.op, **settings), inputs)["dst"].astype(np.float64)


def _magnitude(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)


def _is_float(case: Case) -> bool:
    return case.infos["dst"].dtype.kind == "f"


def _one_step_if_quantized(case: Case) -> Interval | None:
    return within(case, "dst", 1) if case.infos["dst"].quantization else None


def _activation(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Activation)
    if not _is_float(case):
        return _one_step_if_quantized(case)
    return _activated(case.inputs["src"].astype(np.float64), 0, case.op, case)


def _binary(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Binary)
    if not _is_float(case):
        return _one_step_if_quantized(case)
    exact = _in_float32(case)
    return _activated(exact, 3 * EPSILON * np.abs(exact), case.op.activation, case)


def _product(case: Case, slot: str) -> Interval | None:
    fused = getattr(case.op, "activation", None)
    if not _is_float(case):
        return None if clamp_range(fused) else within(case, slot, 1)
    if isinstance(case.op, ops.MatMul):
        terms = case.op._operands(case.infos["lhs"], case.infos["rhs"])[0].depth
    else:
        terms = math.prod(case.infos["weights"].shape[1:])
    error = max(terms, 32) * EPSILON * _in_float32(case, _magnitude)
    return _activated(_in_float32(case), error, fused, case)


def _pool(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Pool2d)
    if not _is_float(case):
        return _one_step_if_quantized(case)
    error = 0 if case.op.kind == "max" else 32 * EPSILON * _in_float32(case, _magnitude)
    return _activated(_in_float32(case), error, case.op.activation, case)


def _reduce(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Reduce)
    if not _is_float(case) or case.op.kind in ("max", "min"):
        return _one_step_if_quantized(case)
    error = 32 * EPSILON * _in_float32(case, _magnitude) + NEGLIGIBLE
    return _activated(_in_float32(case), error, None, case)


def _softmax(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Softmax)
    if not _is_float(case):
        return _one_step_if_quantized(case)
    exact = _in_float32(case)
    error = FUNCTION_ERROR * (np.abs(exact) + case.op.log) + NEGLIGIBLE
    return _activated(exact, error, None, case)


def _graph(case: Case, slot: str) -> Interval | None:
    expected = case.expected[slot]
    if expected.dtype.kind != "f":
        return within(case, slot, 1) if case.infos[slot].quantization else None
    share = GRAPH_ERROR if expected.dtype.itemsize > 2 else 50 * GRAPH_ERROR
    return within(case, slot, share * float(_magnitude(expected).max(initial=1)))


def _real_magnitude(case: Case, slot: str) -> Array:
    return _magnitude(Value(case.inputs[slot], case.infos[slot]).real)


def _anchors(case: Case, slot: str) -> Interval | None:
    if not _is_float(case):
        return _one_step_if_quantized(case)
    return within(case, slot, 2 * EPSILON * float(_magnitude(case.expected[slot]).max(initial=0)))


def _box_transform(case: Case, slot: str) -> Interval | None:
    """A corner is a difference of larger numbers, so its error goes by the box before clipping."""
    assert isinstance(case.op, ops.BoxTransform)
    boxes, deltas = (Value(case.inputs[s], case.infos[s]).real for s in ("boxes", "deltas"))
    plain = {"boxes": boxes.astype(np.float32), "deltas": deltas.astype(np.float32)}
    unclipped = _magnitude(reference.run(case.op, plain)["dst"]).astype(np.float64)
    reach = np.repeat(unclipped.reshape(-1, 4).max(axis=1), 4).reshape(unclipped.shape)
    reach += _magnitude(boxes[:, -4:]).max(axis=1, keepdims=True) + 1
    if "image_sizes" in case.inputs and case.infos["image_sizes"].shape[1] == 3:
        zooms = _real_magnitude(case, "image_sizes")[:, 2]
        reach /= zooms[zooms > 0].min(initial=1)
    error = 32 * EPSILON * reach
    return within(case, slot, error if _is_float(case) else 1 + np.floor(8 * error))


def _box_nms(case: Case, slot: str) -> Interval | None:
    """Only scores that decay are computed. All else is copied or counted."""
    assert isinstance(case.op, ops.BoxNms)
    if slot != "roi_scores" or case.op.method not in ("linear", "gaussian"):
        return None
    error = FUNCTION_ERROR * _magnitude(case.expected[slot].astype(np.float64)) + NEGLIGIBLE
    return within(case, slot, 1 if case.infos[slot].quantization else error)


def _proposals(case: Case, slot: str) -> Interval | None:
    if slot != "rois":
        return None
    error = 32 * EPSILON * float(_real_magnitude(case, "image_sizes").max(initial=0))
    low, high, _ = within(case, slot, 1 if case.infos[slot].quantization else error)
    low[:, 0] = high[:, 0] = case.expected[slot][:, 0]
    return Interval(low, high)


def _roi_align(case: Case, slot: str) -> Interval | None:
    """A sample's position is rounded, which moves it along the slope between two cells."""
    assert isinstance(case.op, ops.RoiAlign)
    cells = max(channels_last(case.infos["src"].shape, case.op.layout)[1:3])
    error = (32 + 8 * cells) * EPSILON * float(_real_magnitude(case, "src").max(initial=0))
    if _is_float(case):
        return within(case, slot, error)
    return within(case, slot, 1 + math.floor(error / float(scales(case.infos[slot]))))


RULES: dict[type, Rule] = {
    ops.Activation: _activation,
    ops.Binary: _binary,
    ops.BoxNms: _box_nms,
    ops.BoxTransform: _box_transform,
    ops.ComputeAnchors: _anchors,
    ops.Conv2d: _product,
    ops.FullyConnected: _product,
    ops.GenerateProposals: _proposals,
    ops.Graph: _graph,
    ops.MatMul: _product,
    ops.Pool2d: _pool,
    ops.Reduce: _reduce,
    ops.RoiAlign: _roi_align,
    ops.Softmax: _softmax,
}
