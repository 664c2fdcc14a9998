"""ONNX's Attention, and ONNX Runtime's Attention and MultiHeadAttention."""

import math
from collections.abc import Sequence

from opslib import ops
from opslib._core.tensor_info import BOOL, FLOAT32, FLOATS
from opslib._errors import ModelError
from .._ir import forms
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, counted, require_broadcast
from ._schemas import Schema, runtime_schema


def split_heads(x: Value, heads: int | None) -> Value:
    """From (batch, length, heads * size) to (batch, heads, length, size)."""
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise ModelError(f"an input of the shape {x.shape} cannot be split into {heads} heads")
    return forms.permute(forms.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return forms.reshape(forms.permute(x, (0, 2, 1, 3)), (batch, length, heads * size))


def _appended(key: Value, value: Value, past: Sequence[Value | None]) -> tuple[Value, Value, int]:
    """The keys and values that follow on from ``past``, and the length of that."""
    if not any(past):
        return key, value, 0
    if past[0] is None or past[1] is None:
        raise ModelError("the past keys and the past values must be given together")
    keys = forms.concat([past[0], key], 2)
    return keys, forms.concat([past[1], value], 2), past[0].shape[2]


def _attention(call: Call) -> list[Value] | None:
    query, key, value = (call.ranked(n, 3, 4) for n in range(3))
    mask, lengths = call.optional(3), call.optional(6)
    # The other forms, and the output of the scores, run as the function that defines them.
    if (
        any(call.outputs[3:])
        or query.dtype not in FLOATS
        or value.dtype != query.dtype
        or (mask is not None and mask.dtype not in (BOOL, query.dtype))
        or call.get("softmax_precision", 1) != 1
    ):
        return None
    call.ignore("qk_matmul_output_mode")
    heads = call.get("q_num_heads"), call.get("kv_num_heads"), call.get("kv_num_heads")
    if is_merged := query.ndim == 3:
        query, key, value = map(split_heads, (query, key, value), heads)
    elif any(n not in (None, x.shape[1]) for n, x in zip(heads, (query, key), strict=False)):
        raise ModelError(f"inputs of rank 4 do not have the {heads[0]} and {heads[1]} heads stated")
    past = call.optional(4), call.optional(5)
    if lengths and any(past):
        raise ModelError("it cannot take both past keys and nonpad_kv_seqlen")
    key, value, offset = _appended(key, value, past)
    if mask is not None and mask.ndim and (missing := key.shape[2] - mask.shape[-1]) > 0:
        hidden = constant(False if mask.dtype == BOOL else -math.inf, mask.dtype)
        mask = forms.concat([mask, forms.filled((*mask.shape[:-1], missing), hidden)], -1)
    reaches = (call.get(f"{side}_window_size", -1) for side in ("left", "right"))
    before, after = (None if n == -1 else min(n, 2**31 - 1) for n in reaches)
    op = ops.Attention(
        scale=call.get("scale"),
        causal=call.flag("is_causal"),
        window=(before, after),
        offset=None if lengths else offset,
        softcap=abs(call.get("softcap", 0)) or None,
    )
    result = apply(op, query=query, key=key, value=value, mask=mask, lengths=lengths)
    return [merge_heads(result) if is_merged else result, key, value]


def _attend_as_runtime(
    call: Call, operands: Sequence[Value], past: Sequence[Value | None], padding: Value | None
) -> list[Value]:
    """What ONNX Runtime's two operators do with their heads. Input 5 of both is a bias."""
    query, key, value = operands
    key, value, offset = _appended(key, value, past)
    batch, _, queries, _ = query.shape
    bias, hidden, keys = call.optional(5), call.get("mask_filter_value"), key.shape[2]
    if padding is not None:
        if padding.shape == (batch,):
            positions = forms.counting(keys, padding.dtype)
            keeps = forms.compare("less", positions, forms.reshape(padding, (batch, 1, 1, 1)))
        elif padding.shape in ((batch, keys), (batch, queries, keys)):
            rows = queries if padding.ndim == 3 else 1
            keeps = forms.compare("greater", forms.reshape(padding, (batch, 1, rows, keys)), 0)
        else:
            raise ModelError(f"a padding mask of the shape {padding.shape} is not supported")
        added = forms.select(keeps, constant(0, FLOAT32), hidden)
        bias = added + forms.widened(bias) if bias else added
    causal = call.flag("unidirectional")
    if causal and keys != offset + queries:
        raise ModelError("unidirectional is supported only with as many new keys as queries")
    op = ops.Attention(scale=call.get("scale") or None, causal=causal)
    return [merge_heads(apply(op, query=query, key=key, value=value, mask=bias)), key, value]


def _multi_head_attention(call: Call) -> list[Value]:
    operands = [call.ranked(0, 3, 3), call.ranked(1, 3, 4), call.ranked(2, 3, 4)]
    past = call.optional(6), call.optional(7)
    if operands[1].ndim == 4 and any(past):
        raise ModelError("keys of rank 4 cannot follow past ones")
    if bias := call.optional(3):
        widths = [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in operands]
        require_broadcast(bias, (sum(widths),))
        # Keys and values that are in heads already are taken to have their biases too.
        pairs = zip(operands, forms.split(bias, widths, 0), strict=True)
        operands = [x + part if x.ndim == 3 else x for x, part in pairs]
    heads = [x if x.ndim == 4 else split_heads(x, call.get("num_heads")) for x in operands]
    return _attend_as_runtime(call, heads, past, call.optional(4))


def _projected_attention(call: Call) -> list[Value]:
    x, weights, bias = call.ranked(0, 3, 3), call.ranked(1, 2, 2), call.optional(2)
    widths = counted(
        "qkv_hidden_sizes", call.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3, 3
    )
    # Three products give dense results, where one would need a copy to split it.
    operands = [forms.matmul(x, part) for part in forms.split(weights, widths, 1)]
    if bias:
        parts = forms.split(call.ranked(2, 1, 1), widths, 0)
        operands = [y + part for y, part in zip(operands, parts, strict=True)]
    past: list[Value | None] = []
    if call.optional(4):
        past += (forms.squeeze(half, [0]) for half in forms.split(call.ranked(4, 5, 5), [1, 1], 0))
    heads = [split_heads(y, call.get("num_heads")) for y in operands]
    result, *present = _attend_as_runtime(call, heads, past, call.optional(3))
    if not any(call.outputs[1:]):
        return [result]
    return [result, forms.concat([forms.unsqueeze(y, [0]) for y in present], 0)]


CONVERTERS: dict[str, Converter] = {"Attention": _attention}


_ATTRIBUTES = {"num_heads": int, "mask_filter_value": -10000.0, "scale": 0.0, "unidirectional": 0}

CONTRIB: dict[str, tuple[Converter, Schema]] = {
    "Attention": (
        _projected_attention,
        runtime_schema(
            2,
            "input weights bias mask_index:int32 past attention_bias past_sequence_length:int32",
            **_ATTRIBUTES,
            do_rotary=0,
            past_present_share_buffer=0,
            rotary_embedding_dim=0,
            qkv_hidden_sizes=[],
        ),
    ),
    "MultiHeadAttention": (
        _multi_head_attention,
        runtime_schema(
            3,
            "query key value bias key_padding_mask:int32 attention_bias past_key past_value "
            "past_sequence_length:int32 cache_indirection:int32",
            **_ATTRIBUTES,
        ),
    ),
}
