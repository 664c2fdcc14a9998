"""The operators of a decoder's attention: rotary embeddings, caches, and GroupQueryAttention."""

from opslib import ops
from opslib._core.sizes import require_fixed, size_max
from opslib._core.tensor_info import INT64
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import cast, reshape
from .._ir.values import NotConstantError, PerValueError, Value, apply, asking, constant
from ._attention import merge_heads, split_heads
from ._call import Call, Converter
from ._schemas import Schema, runtime_schema


def _at(table: Value, positions: Value | None) -> Value:
    """As a gather of its own, this is done once for all the layers."""
    return (
        table if positions is None else apply(ops.Gather(**forms.CHECKED), table, indices=positions)
    )


def _rotated(x: Value, tables: list[Value], interleaved: bool) -> Value:
    return apply(ops.RotaryEmbedding(interleaved=interleaved), x, cos=tables[0], sin=tables[1])


def _rotary(call: Call, tables: list[Value], positions: Value | None, heads: int | None) -> Value:
    x = call.ranked(0, 3, 4)
    y = x if x.ndim == 4 else split_heads(x, heads)
    pairs = (call.get("rotary_embedding_dim") or y.shape[3]) // 2
    if any(table.ndim < 2 or table.shape[-1] < pairs for table in tables):
        raise ModelError(f"the tables must have {pairs} columns, got the shape {tables[0].shape}")
    angles = [_at(forms.sliced(table, {-1: slice(pairs)}), positions) for table in tables]
    y = _rotated(y, angles, call.flag("interleaved"))
    return y if x.ndim == 4 else merge_heads(y)


def _standard_rotary(call: Call) -> Value:
    return _rotary(call, [call[1], call[2]], call.optional(3), call.get("num_heads"))


def _runtime_rotary(call: Call) -> Value:
    x, positions, cos = call.ranked(0, 3, 4), call[1], call.ranked(2, 2, 2)
    if positions.ndim < 2 and positions.info.size == 1:
        # A single position is that of the first token.
        positions = reshape(positions, ()) + forms.counting(x.shape[-2], positions.dtype)
    heads = call.get("num_heads") or x.shape[-1] // max(2 * cos.shape[1], 1)
    return _rotary(call, [cos, call[3]], positions, heads)


def _tensor_scatter(call: Call) -> Value:
    cache, wraps = call.ranked(0, 2), call.choice("mode", ("linear", "circular")) == "circular"
    positions = call.optional(2) or forms.filled(cache.shape[:1], constant(0, INT64))
    op = ops.UpdateCache(call.get("axis"), out_of_range="wrap" if wraps else "error")
    return apply(op, cache=cache, rows=call[1], positions=positions)


def _present_length(call: Call) -> int:
    """The caches grow to the total length, unless they have room for it already."""
    declared = next(iter(call.declared[1:]), None)
    try:
        with asking(None):
            total: int = call.number(6)
    except NotConstantError:
        if declared and len(declared) == 4 and isinstance(declared[2], int):
            return declared[2]
        raise PerValueError(call[6]) from None
    return total


def _grouped_heads(call: Call) -> list[Value]:
    x, heads, key_heads = call.ranked(0, 3, 3), call.get("num_heads"), call.get("kv_num_heads")
    if call.optional(1) is None:
        packed = split_heads(x, heads + 2 * key_heads)
        query, key, value = forms.split(packed, [heads, key_heads, key_heads], 1)
    else:
        query, key, value = map(split_heads, (x, call[1], call[2]), (heads, key_heads, key_heads))
    norm = ops.LayerNorm(epsilon=call.get("qk_norm_epsilon"), center=False)
    query, key = (
        apply(norm, y, scale=weights) if (weights := call.optional(position)) else y
        for y, position in ((query, 14), (key, 15))
    )
    return [query, key, value]


def _group_query_attention(call: Call) -> list[Value]:
    query, key, value = _grouped_heads(call)
    batch, _, count, _ = query.shape
    # A first prompt may be padded on the right, and then has fewer valid keys than queries.
    lengths = (cast(reshape(call[5], (batch,)), INT64) + 1).combined("max", count)
    starts = lengths - count
    if call.flag("do_rotary"):
        positions = call.optional(9) or reshape(starts, (batch, 1)) + forms.counting(count)
        tables = [_at(call.ranked(n, 2, 2), positions) for n in (7, 8)]
        query, key = (_rotated(x, tables, call.flag("rotary_interleaved")) for x in (query, key))
    else:
        call.ignore(7, 8, 9, "rotary_interleaved")
    if call.optional(3) or call.optional(4):
        # ONNX Runtime's builder gives the size of a head a name, as if it could vary.
        require_fixed(*(call.ranked(n, 4, 4).shape[1::2] for n in (3, 4)))
        update = ops.UpdateCache(length=_present_length(call))
        key, value = (
            apply(update, cache=call[n], rows=x, positions=starts)
            for n, x in ((3, key), (4, value))
        )
    call.ignore(6)
    if (bias := call.optional(10)) is not None and call.ranked(10, 4, 4).shape[3] != key.shape[2]:
        missing = size_max(key.shape[2] - bias.shape[3], 0)
        bias = apply(ops.Pad([(0, 0)] * 3 + [(0, missing)]), bias)
    if call.get("smooth_softmax") == 1:
        raise ModelError("smooth_softmax is not supported")
    window = call.get("local_window_size")
    op = ops.Attention(
        scale=call.get("scale") or None,
        causal=call.flag("causal"),
        window=(min(window, 2**31) - 1, None) if window > 0 else None,
        softcap=call.get("softcap") or None,
    )
    result = apply(op, query=query, key=key, value=value, mask=bias, lengths=lengths)
    return [merge_heads(result), key, value]


CONVERTERS: dict[str, Converter] = {
    "RotaryEmbedding": _standard_rotary,
    "TensorScatter": _tensor_scatter,
}

CONTRIB: dict[str, tuple[Converter, Schema]] = {
    "GroupQueryAttention": (
        _group_query_attention,
        runtime_schema(
            1,
            "query key value past_key:float past_value:float seqlens_k:int32 "
            "total_sequence_length:int32 cos_cache sin_cache position_ids:index attention_bias "
            "head_sink k_scale:float v_scale:float q_norm_weight k_norm_weight query_seqlens:int32",
            num_heads=int,
            kv_num_heads=int,
            scale=0.0,
            softcap=0.0,
            causal=1,
            local_window_size=-1,
            do_rotary=0,
            rotary_interleaved=0,
            qk_norm_epsilon=1e-6,
            smooth_softmax=-1,
            qk_output=0,
            sliding_window_cache=0,
            k_quant_type="NONE",
            v_quant_type="NONE",
        ),
    ),
    "RotaryEmbedding": (
        _runtime_rotary,
        runtime_schema(
            4,
            "input position_ids:index cos_cache sin_cache",
            num_heads=0,
            rotary_embedding_dim=0,
            interleaved=0,
            is_packed_batching=0,
            scale=1.0,
        ),
    ),
}
