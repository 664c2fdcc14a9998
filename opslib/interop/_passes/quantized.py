"""Float operators between a dequantize and a quantize become quantized operators."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from opslib import ops
from opslib._core.tensor_info import INT32, is_per_channel, scales
from opslib._errors import ConfigError
from opslib.ops.elementwise import clamp_range
from .._ir.values import Value, apply, constant, request_for
from .rewriting import UsedOnce

_MOVING = ops.Pad, ops.Permute, ops.Reshape, ops.Slice
_COMPUTING = (
    ops.Binary,
    ops.Concat,
    ops.Conv2d,
    ops.ConvTranspose2d,
    ops.FullyConnected,
    ops.MatMul,
    ops.Pool2d,
    ops.Reduce,
    ops.Resize,
)


def _codes(value: Value) -> Value | None:
    """Returns the quantized tensor that ``value`` was dequantized from, if there is one."""
    op, src = value.node.op, value.node.inputs.get("src")
    if isinstance(op, ops.Dequantize):
        return src
    is_exact = isinstance(op, _MOVING) and getattr(op, "value", 0) == 0
    if op is not None and src is not None and is_exact and (codes := _codes(src)):
        return apply(op, codes)
    return None


def _integer_bias(bias: Value, result: Value, src: Value, weights: Value) -> Value | None:
    """Quantizes a bias to the accumulator's scale, unless the rounding would show in the result."""
    if is_per_channel(weights.info) and scales(weights.info).ndim != weights.ndim:
        return None
    unit = scales(weights.info).ravel().astype(np.float64) * float(scales(src.info))
    steps = np.rint(bias.data / unit)
    is_near = np.abs(steps * unit - bias.data) < float(scales(result.info)) / 4
    return constant(steps, INT32) if (is_near & (np.abs(steps) < 2**30)).all() else None


def absorb_quantization(value: Value, used_once: UsedOnce) -> Value | None:
    real = value.made_by(ops.Quantize).get("src")
    if real is None or is_per_channel(value.info):
        return None
    # Where the quantized operator lacks a form that the float one has, the float one stays.
    with suppress(ConfigError):
        if codes := _codes(real):
            same = codes.info == value.info
            return codes if same else apply(ops.Quantize(), codes, dst=request_for(value.info))
        return _quantized_layer(real, value, used_once)
    return None


def _quantized_layer(real: Value, result: Value, used_once: UsedOnce) -> Value | None:
    op, inputs = real.node.op, dict(real.node.inputs)
    if isinstance(op, ops.Activation) and clamp_range(op) and used_once(real):
        real, clamp = inputs["src"], op
        op, inputs = real.node.op, dict(real.node.inputs)
        if getattr(op, "activation", clamp) is not None:
            return None
        # A fused clamp rounds a bound that lies between two codes away from zero, not to even.
        with np.errstate(all="ignore"):
            bounds = np.array(clamp_range(clamp), np.float32) / scales(result.info)
            if (np.abs(bounds) % 2 == 0.5).any():
                return None
        op = replace(op, activation=clamp)  # type: ignore[type-var]
    if not isinstance(op, _COMPUTING) or not used_once(real):
        return None
    bias = inputs.pop("bias", None)
    codes = {slot: found for slot, x in inputs.items() if (found := _codes(x))}
    if len(codes) < len(inputs) or is_per_channel(codes.get("src", result).info):
        return None
    if bias is not None:
        if not bias.is_constant or not (bias := _integer_bias(bias, result, **codes)):
            return None
        codes["bias"] = bias
    return apply(op, **codes, dst=request_for(result.info))
