"""The reference of attention."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import BOOL, TensorInfo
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
