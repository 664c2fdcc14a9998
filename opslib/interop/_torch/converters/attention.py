"""Attention, and the fused layers that ``torch.nn``'s transformers use for inference."""

import math

from opslib import ops
from opslib._core.tensor_info import BOOL
from ..._ir import forms
from ..._ir.forms import permute, reshape
from ..._ir.values import Value, apply
from ..._source import supported
from ..arguments import Arguments, Converter

_HEADS_FIRST = 0, 2, 1, 3


def _attention(args: Arguments) -> Value:
    op = ops.Attention(scale=args.scale, causal=args.is_causal, offset=0)
    return apply(op, query=args.query, key=args.key, value=args.value, mask=args.attn_mask)


def _safe_softmax(args: Arguments) -> Value:
    peaks = apply(ops.Reduce("max", axes=args.dim, keepdims=True), x := args.self)
    is_seen = forms.compare("not_equal", peaks, -math.inf)
    return forms.select(is_seen, apply(ops.Softmax(args.dim), x), 0)


def _linear(x: Value, weights: Value, bias: Value) -> Value:
    rows = apply(ops.FullyConnected(), reshape(x, (-1, x.shape[-1])), weights=weights, bias=bias)
    return reshape(rows, (*x.shape[:-1], -1))


def _multi_head(args: Arguments, sources: list[Value], heads: int) -> Value:
    args.ignore("embed_dim")
    matrices, biases = (forms.split(x, 3, 0) for x in (args.qkv_weight, args.qkv_bias))
    query, key, value = (
        permute(reshape(y, (*y.shape[:2], heads, -1)), _HEADS_FIRST)
        for y in map(_linear, sources, matrices, biases)
    )
    mask = None if args.mask is None else apply(ops.Not(), forms.cast(args.mask, BOOL))
    # A mask of type 1 marks the padding among each sequence's keys.
    if args.mask_type == 1 and mask is not None:
        mask = forms.unsqueeze(mask, [1, 2])
    mixed = apply(ops.Attention(fill=math.nan), query=query, key=key, value=value, mask=mask)
    merged = reshape(permute(mixed, _HEADS_FIRST), sources[0].shape)
    return _linear(merged, args.proj_weight, args.proj_bias)


def _native_multi_head(args: Arguments) -> Value:
    # The weights are a second result, and a node whose user needs that is not converted.
    args.ignore("need_weights", "average_attn_weights")
    return _multi_head(args, [args.query, args.key, args.value], args.num_head)


def _encoder_layer(args: Arguments) -> Value:
    def attend(x: Value) -> Value:
        return _multi_head(args, [x] * 3, args.num_heads)

    def feed_forward(x: Value) -> Value:
        hidden = _linear(x, args.ffn_weight_1, args.ffn_bias_1)
        hidden = forms.activate("gelu" if args.use_gelu else "relu", hidden)
        return _linear(hidden, args.ffn_weight_2, args.ffn_bias_2)

    x: Value = args.src
    supported("the rank", x.ndim, [3])
    norm = ops.LayerNorm(epsilon=args.eps)
    for n, block in (1, attend), (2, feed_forward):
        affine = {
            "scale": getattr(args, f"norm_weight_{n}"),
            "bias": getattr(args, f"norm_bias_{n}"),
        }
        x = (
            x + block(apply(norm, x, **affine))
            if args.norm_first
            else apply(norm, x + block(x), **affine)
        )
    return x


CONVERTERS: dict[str, Converter] = {
    "_native_multi_head_attention": _native_multi_head,
    "_safe_softmax": _safe_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
