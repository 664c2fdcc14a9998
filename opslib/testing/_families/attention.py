"""The strategy and the tolerance of attention."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from opslib import ops, reference
from opslib._core.arrays import Array
from opslib._core.tensor_info import BOOL, FLOAT32, FLOATS, INT32, INT64, DType, TensorInfo
from .._case import Case, strategy_for, tolerance_for
from .._strategies import rarely, tensors
from .common import image_count
from .intervals import EPSILON, FUNCTION_ERROR, NEGLIGIBLE, Interval, magnitude

_lengths = st.one_of(st.integers(1, 20), st.integers(0, 210))
_sizes = st.sampled_from([8, 1, 3, 16, 21, 64, 0, 150])
_reaches = st.one_of(st.none(), st.integers(0, 9), st.integers(0, 150))


@strategy_for(ops.Attention, FLOATS)
def attention(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.Attention(
        scale=draw(st.sampled_from([None, None, 1, -0.3])),
        causal=draw(st.booleans()),
        window=draw(st.one_of(st.none(), st.tuples(_reaches, _reaches))),
        offset=draw(st.one_of(st.none(), st.integers(-3, 30))),
        softcap=draw(st.sampled_from([None, None, 2, 50])),
        fill=draw(st.sampled_from([0, 0, 7, math.nan])),
    )
    batch, key_heads, group = image_count(draw), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    queries, keys, size = draw(_lengths), draw(_lengths), draw(_sizes)
    shapes = {
        "query": (batch, key_heads * group, queries, size),
        "key": (batch, key_heads, keys, size),
        "value": (batch, key_heads, keys, draw(st.one_of(st.just(size), _sizes))),
    }
    extremes = rarely(draw)
    inputs = {s: draw(tensors(TensorInfo(x, dtype), extremes=extremes)) for s, x in shapes.items()}
    if draw(st.booleans()):
        whole = (*shapes["query"][:3], keys)[draw(st.integers(0, 4)) :]
        shape = [draw(st.sampled_from([n, n, 1])) for n in whole]
        kind = draw(st.sampled_from([BOOL, dtype, FLOAT32]))
        inputs["mask"] = mask = draw(tensors(TensorInfo(shape, kind), extremes=extremes))
        if kind != BOOL and draw(st.booleans()):
            mask[draw(tensors(TensorInfo(shape, BOOL)))] = -np.inf
    if draw(st.booleans()):
        counts = draw(st.lists(st.integers(-1, keys + 1), min_size=batch, max_size=batch))
        inputs["lengths"] = np.array(counts, draw(st.sampled_from([INT64, INT32])))
    return Case(op, inputs)


@tolerance_for(ops.Attention)
def attention_tolerance(case: Case, slot: str) -> Interval | None:
    """An error in a score is a relative one in its weight. Each scales the values that it meets."""
    op, inputs = case.op, case.inputs
    assert isinstance(op, ops.Attention)
    query, key, value = (inputs[name].astype(np.float64) for name in ("query", "key", "value"))
    group = query.shape[1] // max(key.shape[1], 1)
    key, value = np.repeat(key, group, axis=1), np.repeat(value, group, axis=1)
    sizes = abs(op._scale_for(case.infos["query"])) * magnitude(query) @ magnitude(key).mT
    score_error = (math.sqrt(query.shape[-1]) + 2) * EPSILON * sizes
    if "mask" in inputs:
        score_error = score_error + EPSILON * magnitude(inputs["mask"].astype(np.float64))
    relative = FUNCTION_ERROR + 2 * score_error.max(axis=-1, keepdims=True, initial=0)

    def widened(x: Array) -> Array:
        return x.astype(FLOAT32) if x.dtype.kind == "f" else x

    wide = {name: widened(x) for name, x in inputs.items()}
    exact = reference.run(op, wide)["dst"].astype(np.float64)
    typical = reference.run(replace(op, fill=0), wide | {"value": magnitude(wide["value"])})["dst"]
    error = np.where(np.isfinite(exact), relative * magnitude(typical) + NEGLIGIBLE, 0)
    # A hidden key has the weight zero, and kernels differ in whether they multiply by it.
    undecided = np.broadcast_to(~np.isfinite(value).all(axis=2, keepdims=True), exact.shape)
    dtype = case.infos["dst"].dtype
    low, high = (np.where(undecided, sign * np.inf, exact + sign * error) for sign in (-1, 1))
    return Interval(low.astype(dtype), high.astype(dtype), undecided)
