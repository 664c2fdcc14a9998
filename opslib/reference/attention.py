"""The references of attention, its positions and its cache."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import BOOL, TensorInfo, zero_points
from opslib._errors import OutOfRangeError
from opslib.ops.attention import HIDING
from ._values import Value, reference_for, store


@reference_for(ops.Attention)
def attention(
    op: ops.Attention,
    query: Value,
    key: Value,
    value: Value,
    dst: TensorInfo,
    mask: Value | None = None,
    lengths: Value | None = None,
) -> Array:
    batch, heads, queries, _ = dst.shape
    _, key_heads, keys, _ = key.info.shape
    bias = np.zeros(()) if mask is None else mask.real
    if mask is not None and mask.info.dtype == BOOL:
        bias = np.where(mask.stored, 0, -np.inf)
    bias = np.broadcast_to(bias, (batch, heads, queries, keys))
    (before, after), result = op._reach, np.empty(dst.shape)
    all_queries, all_keys, all_values = query.real, key.real, value.real
    for n, head in np.ndindex(batch, heads):
        valid = keys if lengths is None else min(max(int(lengths.stored[n]), 0), keys)
        k, v = (x[n, head // (heads // key_heads), :valid] for x in (all_keys, all_values))
        scores = op._scale_for(query.info) * np.einsum("qd,kd->qk", all_queries[n, head], k)
        if op.softcap is not None:
            scores = op.softcap * np.tanh(scores / op.softcap)
        added = bias[n, head, :, :valid]
        scores = np.where(added < np.float32(HIDING), added, scores + added)

        offset = valid - queries if op.offset is None else op.offset
        ahead = np.arange(valid) - (offset + np.arange(queries)[:, np.newaxis])
        if before is not None:
            scores[ahead < -before] = -np.inf
        if after is not None:
            scores[ahead > after] = -np.inf
        peak = scores.max(axis=1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - peak)
        averages = np.einsum("qk,kd->qd", weights / weights.sum(axis=1, keepdims=True), v)
        result[n, head] = np.where(peak == -np.inf, op.fill, averages)
    return store(result, dst)


@reference_for(ops.RotaryEmbedding)
def rotary_embedding(
    op: ops.RotaryEmbedding,
    src: Value,
    cos: Value,
    sin: Value,
    dst: TensorInfo,
    positions: Value | None = None,
) -> Array:
    tables, pairs, result = [cos.real, sin.real], cos.info.shape[-1], src.real
    if positions is not None and dst.size:
        if ((positions.stored < 0) | (positions.stored >= len(cos.stored))).any():
            raise OutOfRangeError("RotaryEmbedding: a position is out of range")
        tables = [table[positions.stored] for table in tables]
    if dst.size:
        c, s = (table[..., np.newaxis, :, :] for table in tables)
        first, second = np.split(np.arange(2 * pairs), 2)
        if op.interleaved:
            first, second = 2 * first, 2 * first + 1
        a, b = result[..., first], result[..., second]
        result[..., first], result[..., second] = a * c - b * s, a * s + b * c
    return store(result, dst)


@reference_for(ops.UpdateCache)
def update_cache(
    op: ops.UpdateCache, cache: Value, rows: Value, positions: Value, dst: TensorInfo
) -> Array:
    result = np.full(dst.shape, zero_points(dst), dst.dtype)
    lines, old, new = (np.moveaxis(x, op.axis, 1) for x in (result, cache.stored, rows.stored))
    lines[:, : old.shape[1]] = old
    capacity, count = lines.shape[1], new.shape[1]
    for batch, start in enumerate(positions.stored.tolist() if dst.size else ()):
        if op.out_of_range == "error" and not 0 <= start <= capacity - count:
            raise OutOfRangeError(f"UpdateCache: {count} rows from {start} exceed {capacity}")
        for n in range(count):
            at = (start + n) % capacity if op.out_of_range == "wrap" else start + n
            if 0 <= at < capacity:
                lines[batch, at] = new[batch, n]
    return result
