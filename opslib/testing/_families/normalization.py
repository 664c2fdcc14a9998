"""The strategies and tolerances of softmax and the normalizations."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import BYTES, FLOAT32, FLOATS, DType, TensorInfo
from opslib.ops._checks import channels_last, in_layout
from .._case import Case, strategy_for, tolerance_for
from .._strategies import shapes, tensors
from .common import any_axis, fused_activations, layouts, line_shape, numeric, requantized
from .intervals import (
    EPSILON,
    FUNCTION_ERROR,
    NEGLIGIBLE,
    Interval,
    activated,
    float_tolerance_for,
    in_float32,
    magnitude,
)


@strategy_for(ops.Softmax, FLOATS + BYTES)
def softmax(draw: st.DrawFn, dtype: DType) -> Case:
    src = numeric(draw, dtype, shapes(1))
    axis = any_axis(draw, src.ndim)
    op = ops.Softmax(axis, beta=draw(st.sampled_from([1, 0.3, 4])), log=draw(st.booleans()))
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


@float_tolerance_for(ops.Softmax)
def softmax_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Softmax)
    exact = in_float32(case)
    error = FUNCTION_ERROR * (np.abs(exact) + case.op.log) + NEGLIGIBLE
    return activated(exact, error, None, case)


_epsilons = st.sampled_from([1e-5, 1e-5, 0.5, 0.0])


def _off_center(draw: st.DrawFn, shape: Sequence[int], dtype: DType) -> Array:
    """Random data, often with a mean that is far larger than its deviation."""
    mean = draw(st.sampled_from([0, 0, 1.5, -30, 1e4]))
    return np.asarray(draw(tensors(TensorInfo(shape, dtype))) + dtype.type(mean))


def _weights(draw: st.DrawFn, shape: Sequence[int], dtype: DType) -> Array:
    info = TensorInfo(shape, draw(st.sampled_from([dtype, dtype, FLOAT32])))
    return draw(tensors(info, extremes=False))


def _some_slots(draw: st.DrawFn) -> tuple[str, ...]:
    return draw(st.sampled_from([("scale", "bias"), ("scale", "bias"), ("scale",), ("bias",), ()]))


@strategy_for(ops.LayerNorm, FLOATS)
def layer_norm(draw: st.DrawFn, dtype: DType) -> Case:
    shape = line_shape(draw, 1)
    op = ops.LayerNorm(
        any_axis(draw, len(shape)), epsilon=draw(_epsilons), center=draw(st.booleans())
    )
    inputs = {"src": _off_center(draw, shape, dtype)}
    for slot in _some_slots(draw):
        sizes = list(shape[op.axis :])
        if draw(st.integers(0, 3)) == 3:
            padded = [1] * (len(shape) - len(sizes)) + sizes
            kept = padded[draw(st.integers(0, len(padded))) :]
            sizes = [draw(st.sampled_from([size, 1])) for size in kept]
        inputs[slot] = _weights(draw, sizes, dtype)
    return Case(op, inputs)


@strategy_for(ops.GroupNorm, FLOATS)
def group_norm(draw: st.DrawFn, dtype: DType) -> Case:
    *others, channels = line_shape(draw, 2)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = draw(st.sampled_from([None, *divisors]))
    op = ops.GroupNorm(groups, epsilon=draw(_epsilons), layout=draw(layouts))
    src = _off_center(draw, in_layout((*others, channels), op.layout), dtype)
    weights = {slot: _weights(draw, (channels,), dtype) for slot in _some_slots(draw)}
    return Case(op, {"src": src, **weights})


def _weight_magnitudes(case: Case, slot: str, default: float) -> Array | float:
    """The magnitudes of some weights, in a shape that broadcasts against the output."""
    if slot not in case.inputs:
        return default
    sizes = magnitude(case.inputs[slot].astype(np.float64))
    is_planar = getattr(case.op, "layout", None) == "nchw"
    return sizes.reshape(sizes.shape + (1,) * (case.infos["src"].ndim - 2)) if is_planar else sizes


@tolerance_for(ops.GroupNorm, ops.LayerNorm)
def standardized_tolerance(case: Case, slot: str) -> Interval | None:
    """The mean's error is a fraction of the deviation, so the output's grows with ``scale``."""
    assert isinstance(case.op, ops.LayerNorm | ops.GroupNorm)
    exact, bias = in_float32(case), _weight_magnitudes(case, "bias", 0)
    shift = _weight_magnitudes(case, "scale", 1) * getattr(case.op, "center", True)
    error = FUNCTION_ERROR * (magnitude(exact) + bias + shift) + NEGLIGIBLE
    return activated(exact, error, None, case)


@strategy_for(ops.BatchNorm, FLOATS)
def batch_norm(draw: st.DrawFn, dtype: DType) -> Case:
    shape = line_shape(draw, 2)
    op = ops.BatchNorm(draw(_epsilons), activation=draw(fused_activations), layout=draw(layouts))
    inputs = {
        "src": draw(tensors(TensorInfo(in_layout(shape, op.layout), dtype))),
        "mean": _weights(draw, shape[-1:], dtype),
        "variance": np.abs(_weights(draw, shape[-1:], dtype)),
    }
    return Case(op, inputs | {s: _weights(draw, shape[-1:], dtype) for s in _some_slots(draw)})


@tolerance_for(ops.BatchNorm)
def batch_norm_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.BatchNorm)
    exact = in_float32(case)
    error = 8 * EPSILON * (magnitude(exact) + _weight_magnitudes(case, "bias", 0)) + NEGLIGIBLE
    return activated(exact, error, case.op.activation, case)


@strategy_for(ops.L2Normalize, FLOATS + BYTES)
def l2_normalize(draw: st.DrawFn, dtype: DType) -> Case:
    src = numeric(draw, dtype, line_shape(draw, 1))
    op = ops.L2Normalize(any_axis(draw, src.ndim), epsilon=draw(st.sampled_from([1e-6, 0.0, 2.0])))
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


@float_tolerance_for(ops.L2Normalize)
def l2_normalize_tolerance(case: Case, slot: str) -> Interval | None:
    exact = in_float32(case)
    return activated(exact, 32 * EPSILON * magnitude(exact) + NEGLIGIBLE, None, case)


@strategy_for(ops.LocalResponseNorm, FLOATS)
def local_response_norm(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.LocalResponseNorm(
        draw(st.sampled_from([5, 1, 2, 3, 4, 11, 20, 2**31 - 1])),
        alpha=draw(st.sampled_from([1e-4, 1.0, 9.0])),
        beta=draw(st.sampled_from([0.75, 0.5, 1.0, 0.3, 2.0, -0.6])),
        bias=draw(st.sampled_from([1.0, 2.0, 0.01])),
        layout=draw(layouts),
    )
    shape = in_layout(draw(shapes(2, 5)), op.layout)
    return Case(op, {"src": draw(tensors(TensorInfo(shape, dtype)))})


@tolerance_for(ops.LocalResponseNorm)
def local_response_norm_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.LocalResponseNorm)
    terms = min(case.op.size, channels_last(case.infos["src"].shape, case.op.layout)[-1])
    relative = FUNCTION_ERROR + terms * EPSILON * abs(case.op.beta)
    exact = in_float32(case)
    return activated(exact, relative * magnitude(exact) + NEGLIGIBLE, None, case)
