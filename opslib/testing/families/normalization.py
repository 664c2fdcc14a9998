"""Cases of the normalizations and of running sums."""

import math
from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st

from ..._arrays import Array
from ..._tensor_info import FLOAT32, DType, TensorInfo
from ...ops._rules import in_layout
from ...ops.cumsum import CumSum
from ...ops.normalization import BatchNorm, GroupNorm, L2Normalize, LayerNorm, LocalResponseNorm
from .._case import Case
from .._strategies import rarely, shapes, tensors
from .common import fused_activations, layouts, numeric, requantized

_epsilons = st.sampled_from([1e-5, 1e-5, 0.5, 0.0])


def _shape(draw: st.DrawFn, min_rank: int) -> tuple[int, ...]:
    return draw(shapes(min_rank, 5, most=100_000 if rarely(draw) else 6000))


def _axis(draw: st.DrawFn, rank: int) -> int:
    return draw(st.one_of(st.just(-1), st.integers(-rank, rank - 1)))


def _off_center(draw: st.DrawFn, shape: Sequence[int], dtype: DType) -> Array:
    """Often with a mean that dwarfs the deviation."""
    mean = draw(st.sampled_from([0, 0, 1.5, -30, 1e4]))
    return np.asarray(draw(tensors(TensorInfo(shape, dtype))) + dtype.type(mean))


def _weights(draw: st.DrawFn, shape: Sequence[int], dtype: DType) -> Array:
    info = TensorInfo(shape, draw(st.sampled_from([dtype, dtype, FLOAT32])))
    return draw(tensors(info, extremes=False))


def _some_slots(draw: st.DrawFn) -> tuple[str, ...]:
    return draw(st.sampled_from([("scale", "bias"), ("scale", "bias"), ("scale",), ("bias",), ()]))


def layer_norm(draw: st.DrawFn, dtype: DType) -> Case:
    shape = _shape(draw, 1)
    op = LayerNorm(_axis(draw, len(shape)), epsilon=draw(_epsilons), center=draw(st.booleans()))
    inputs = {"src": _off_center(draw, shape, dtype)}
    for slot in _some_slots(draw):
        sizes = list(shape[op.axis :])
        if draw(st.integers(0, 3)) == 3:
            padded = [1] * (len(shape) - len(sizes)) + sizes
            kept = padded[draw(st.integers(0, len(padded))) :]
            sizes = [draw(st.sampled_from([size, 1])) for size in kept]
        inputs[slot] = _weights(draw, sizes, dtype)
    return Case(op, inputs)


def group_norm(draw: st.DrawFn, dtype: DType) -> Case:
    *others, channels = _shape(draw, 2)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = draw(st.sampled_from([None, *divisors]))
    op = GroupNorm(groups, epsilon=draw(_epsilons), layout=draw(layouts))
    src = _off_center(draw, in_layout((*others, channels), op.layout), dtype)
    weights = {slot: _weights(draw, (channels,), dtype) for slot in _some_slots(draw)}
    return Case(op, {"src": src, **weights})


def batch_norm(draw: st.DrawFn, dtype: DType) -> Case:
    shape = _shape(draw, 2)
    op = BatchNorm(draw(_epsilons), activation=draw(fused_activations), layout=draw(layouts))
    inputs = {
        "src": draw(tensors(TensorInfo(in_layout(shape, op.layout), dtype))),
        "mean": _weights(draw, shape[-1:], dtype),
        "variance": np.abs(_weights(draw, shape[-1:], dtype)),
    }
    return Case(op, inputs | {s: _weights(draw, shape[-1:], dtype) for s in _some_slots(draw)})


def l2_normalize(draw: st.DrawFn, dtype: DType) -> Case:
    src = numeric(draw, dtype, _shape(draw, 1))
    op = L2Normalize(_axis(draw, src.ndim), epsilon=draw(st.sampled_from([1e-6, 0.0, 2.0])))
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


def local_response_norm(draw: st.DrawFn, dtype: DType) -> Case:
    op = LocalResponseNorm(
        draw(st.sampled_from([5, 1, 2, 3, 4, 11, 20, 2**31 - 1])),
        alpha=draw(st.sampled_from([1e-4, 1.0, 9.0])),
        beta=draw(st.sampled_from([0.75, 0.5, 1.0, 0.3, 2.0, -0.6])),
        bias=draw(st.sampled_from([1.0, 2.0, 0.01])),
        layout=draw(layouts),
    )
    shape = in_layout(draw(shapes(2, 5)), op.layout)
    return Case(op, {"src": draw(tensors(TensorInfo(shape, dtype)))})


def cumsum(draw: st.DrawFn, dtype: DType) -> Case:
    shape = _shape(draw, 1)
    shape = (math.prod(shape),) if rarely(draw) else shape
    op = CumSum(_axis(draw, len(shape)), exclusive=draw(st.booleans()), reverse=draw(st.booleans()))
    return Case(op, {"src": draw(tensors(TensorInfo(shape, dtype)))})
