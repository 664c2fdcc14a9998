"""The strategies and tolerances of attention, its positions and its cache."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from opslib import ops, reference
from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    REALS,
    DType,
    TensorInfo,
    kind_of,
)
from .._case import Case, strategy_for, tolerance_for
from .._strategies import rarely, tensor_infos, tensors
from .._strategies import shapes as any_shapes
from .common import image_count
from .intervals import EPSILON, FUNCTION_ERROR, NEGLIGIBLE, Interval, activated, magnitude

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
    if draw(st.integers(0, 3)) == 3:
        # A step of decoding, whose keys are cut into parts.
        queries, keys, group = 1, draw(st.integers(400, 1100)), draw(st.integers(1, 7))
    shapes = {
        "query": (batch, key_heads * group, queries, size),
        "key": (batch, key_heads, keys, size),
        "value": (batch, key_heads, keys, draw(st.one_of(st.just(size), _sizes))),
    }
    extremes = rarely(draw)
    cached = draw(st.sampled_from([dtype, *FLOATS]))
    infos = {s: TensorInfo(x, dtype if s == "query" else cached) for s, x in shapes.items()}
    inputs = {slot: draw(tensors(info, extremes=extremes)) for slot, info in infos.items()}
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
        return x.astype(FLOAT32) if kind_of(x.dtype) == "f" else x

    wide = {name: widened(x) for name, x in inputs.items()}
    exact = reference.run(op, wide)["dst"].astype(np.float64)
    typical = reference.run(replace(op, fill=0), wide | {"value": magnitude(wide["value"])})["dst"]
    error = np.where(np.isfinite(exact), relative * magnitude(typical) + NEGLIGIBLE, 0)
    # A hidden key has the weight zero, and kernels differ in whether they multiply by it.
    undecided = np.broadcast_to(~np.isfinite(value).all(axis=2, keepdims=True), exact.shape)
    dtype = case.infos["dst"].dtype
    low, high = (np.where(undecided, sign * np.inf, exact + sign * error) for sign in (-1, 1))
    return Interval(low.astype(dtype), high.astype(dtype), undecided)


@strategy_for(ops.RotaryEmbedding, FLOATS)
def rotary_embedding(draw: st.DrawFn, dtype: DType) -> Case:
    batch, length, pairs = image_count(draw), draw(_lengths), draw(st.sampled_from([32, 1, 5, 16]))
    size = 2 * pairs + draw(st.sampled_from([0, 0, 1, 24]))
    inputs = {
        "src": draw(tensors(TensorInfo((batch, draw(st.integers(1, 3)), length, size), dtype)))
    }
    rows = draw(st.sampled_from([(batch, length), (1, length), (length,)]))
    if draw(st.booleans()):
        rng = np.random.default_rng(draw(st.integers(0, 255)))
        inputs["positions"] = rng.integers(0, 9, rows, draw(st.sampled_from([INT64, INT32])))
        rows = (9,)
    table = TensorInfo((*rows, pairs), draw(st.sampled_from(FLOATS)))
    inputs |= {slot: draw(tensors(table, extremes=False)) for slot in ("cos", "sin")}
    return Case(ops.RotaryEmbedding(interleaved=draw(st.booleans())), inputs)


@tolerance_for(ops.RotaryEmbedding)
def rotary_tolerance(case: Case, slot: str) -> Interval:
    wide = {
        name: x if name == "positions" else x.astype(FLOAT32) for name, x in case.inputs.items()
    }
    sizes = wide | {name: magnitude(wide[name]) for name in ("src", "cos", "sin")}
    # One sign of the sines makes the two terms add up.
    turns = (reference.run(case.op, sizes | {"sin": x * sizes["sin"]})["dst"] for x in (-1, 1))
    exact = reference.run(case.op, wide)["dst"].astype(np.float64)
    return activated(exact, 2 * EPSILON * np.maximum(*turns), None, case)


@strategy_for(ops.UpdateCache, (*REALS, BOOL))
def update_cache(draw: st.DrawFn, dtype: DType) -> Case:
    cache = draw(tensor_infos([dtype], any_shapes(2, 5, most=4000)))
    axis = draw(st.integers(1, cache.ndim - 1))
    length = cache.shape[axis] + draw(st.sampled_from([0, 0, -1, 3]))
    op = ops.UpdateCache(
        draw(st.sampled_from([axis, axis - cache.ndim])),
        length=max(length, 0),
        out_of_range=draw(st.sampled_from(["error", "drop", "wrap"])),
    )
    capacity = max(cache.shape[axis], length)
    count = draw(st.integers(min(capacity, 1), capacity))
    shape = *cache.shape[:axis], count, *cache.shape[axis + 1 :]
    own = draw(st.sampled_from([dtype, *FLOATS])) if dtype in FLOATS else dtype
    rows = TensorInfo(shape, own, cache.quantization)
    kind = draw(st.sampled_from([INT64, INT32]))
    starts = st.integers(0, capacity - count)
    if op.out_of_range != "error":
        starts |= st.sampled_from(
            [-1, -count, capacity - 1, np.iinfo(kind).min, np.iinfo(kind).max]
        )
    positions = np.array([draw(starts) for _ in range(min(shape[0], 3))], kind)
    inputs = {"cache": draw(tensors(cache)), "rows": draw(tensors(rows))}
    return Case(op, inputs | {"positions": np.resize(positions, shape[0])}, cache=cache, rows=rows)
