"""TFLite's convolutions and matrix products."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import (
    BYTES,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    OutputInfo,
    kind_of,
    scales,
)
from opslib._errors import ConfigError, ModelError
from .._ir.blocks import dynamic_layer, packed_codes
from .._ir.forms import AS_STORED, cast, permute, quantized_as, reshape
from .._ir.values import Value, apply, constant
from .._source import supported
from .call import TYPE_NAMES, Call, Converter
from .quantization import per_tensor, real_weights, requantized, signed_weights


def _weights(x: Value, weights: Value) -> Value:
    """Dequantizes the weights if the input is float, as it is in a dynamic-range model."""
    if kind_of(x.dtype) != "f" or weights.dtype == x.dtype:
        return weights
    return real_weights(weights)


def _bias(call: Call, position: int, x: Value, *, checks_scale: bool) -> Value | None:
    """Returns the bias. Its scale must be the input's times the weights' where LiteRT checks."""
    if (bias := call.optional(position)) is None:
        return None
    src, dst = x.info.quantization, call.dst.quantization
    weights, given = call.scaling(1), call.scaling(position)
    if checks_scale and given and src and dst and weights and weights.axis is None:
        wanted = per_tensor(src, "the input")[0] * per_tensor(weights, "the weights")[0]
        if np.abs(np.subtract(given.scale, wanted)).max() > 0.02 * max(np.max(dst.scale), wanted):
            raise ModelError(f"the bias must have the scale {wanted:.6g}, got {given}")
    return reshape(bias, (-1,))


def _require_exact_sums(call: Call) -> None:
    """Checks the accumulator type that the model asks for. opslib's sums are exact for each."""
    code = call.options["quantized_bias_type"]
    supported("quantized_bias_type", TYPE_NAMES.get(code, code), ("FLOAT32", "INT32", "INT64"))


def _integer_sums(x: Value, product: Callable[[Value], Value]) -> Value:
    """Computes a product's exact sums. opslib multiplies bytes, so int16 is split into two."""
    if x.dtype != INT16:
        return cast(product(x), INT64)
    supported("the zero point of int16", per_tensor(x.info.quantization, "the input")[1], [0])
    codes = quantized_as(x, None)
    parts = cast(codes.combined("shift_right", 8), INT8), cast(codes.combined("and", 255), UINT8)
    high, low = (cast(product(quantized_as(part, AS_STORED)), INT64) for part in parts)
    return high * 256 + low


def _product(call: Call, op: Any, x: Value, weights: Value, bias: Value | None = None) -> Value:
    def operands(x: Value) -> dict[str, Value]:
        return dict(zip(op._slots.inputs, (x, weights), strict=False))

    if not x.info.quantization or (x.dtype in BYTES and call.dst.dtype in BYTES):
        return call.apply(op, **operands(x), **({"bias": bias} if bias else {}))
    activation = getattr(op, "activation", None)
    supported("the output type", str(call.dst.dtype), ["int16"])
    bare = replace(op, activation=None) if activation else op
    sums = _integer_sums(x, lambda part: apply(bare, **operands(part), dst=OutputInfo(INT32)))
    if bias is not None:
        if bias.dtype not in (INT32, INT64) or bias.shape != sums.shape[-1:]:
            raise ModelError(f"the bias must be int32 or int64, one a filter, got {bias.info}")
        sums += cast(bias, INT64)
    if not weights.info.quantization:
        raise ModelError("the weights have no scale")
    step = per_tensor(x.info.quantization, "the input")[0]
    result = requantized(sums, step * scales(weights.info).ravel().astype(float), call.outputs[0])
    return apply(activation, result) if activation else result


def _convolve(call: Call, order: tuple[int, ...]) -> Value:
    x = call.ranked(0, 4)
    weights = permute(_weights(x, call.ranked(1, 4)), order)
    dilation = call.options["dilation_h_factor"], call.options["dilation_w_factor"]
    groups = max(x.shape[3] // max(weights.shape[3], 1), 1)
    op = ops.Conv2d(dilation=dilation, groups=groups, **call.window)
    return _product(call, op, x, weights, _bias(call, 2, x, checks_scale=x.dtype == UINT8))


def _convolution(call: Call) -> Value:
    _require_exact_sums(call)
    return _convolve(call, (0, 1, 2, 3))


def _depthwise_convolution(call: Call) -> Value:
    supported("the first size of the weights", call.ranked(1, 4).shape[0], [1])
    return _convolve(call, (3, 1, 2, 0))


def _transposed_convolution(call: Call) -> Value:
    _require_exact_sums(call)
    x, shape, settings = call.ranked(2, 4), call.integers(0, 4), call.window
    padding, extra = [], []
    weights = _weights(x, call.ranked(1, 4))
    for axis, step in enumerate(settings["stride"], 1):
        supported("the stride", step, range(1, 2**31))
        wanted, taps = shape[axis], weights.shape[axis]
        # The padding is that of the convolution from the output back to the input.
        inputs = ceil_div(wanted if settings["padding"] == "same" else wanted - taps + 1, step)
        before = max(0, (inputs - 1) * step + taps - wanted) // 2
        after = (x.shape[axis] - 1) * step + taps - before - wanted
        padding.append((before, max(after, 0)))
        extra.append(max(-after, 0))
    supported("the number of output channels", shape[3], weights.shape[:1])
    settings["padding"] = padding
    op = ops.ConvTranspose2d(**settings, output_padding=extra)
    return _product(call, op, x, weights, _bias(call, 3, x, checks_scale=x.dtype == UINT8))


def _transposed_with_bias(call: Call) -> Value:
    x, weights, padding = call.ranked(0, 4), call.ranked(1, 4), []
    supported("padding", call.options["padding"], (1, 2))
    stride = call.options["stride_h"], call.options["stride_w"]
    for size, taps, step in zip(x.shape[1:], weights.shape[1:], stride, strict=False):
        supported("the stride", step, range(1, 2**31))
        # MediaPipe works "same" out as it would for a convolution of this input.
        total = max(taps - (size - 1) % step - 1, 0) if call.options["padding"] == 1 else 0
        padding.append((total // 2, total - total // 2))
    return apply(ops.ConvTranspose2d(stride, padding=padding), x, weights=weights, bias=call[2])


def _convolution_3d(call: Call) -> Value:
    op = ops.Conv3d(
        [call.options[f"stride_{axis}"] for axis in "dhw"],
        padding=call.choice("padding", ("same", "valid")),
        dilation=[call.options[f"dilation_{axis}_factor"] for axis in "dhw"],
        activation=call.activation,
    )
    return apply(
        op, call[0], weights=permute(call.ranked(1, 5), (4, 0, 1, 2, 3)), bias=call.optional(2)
    )


def _dynamic_range(
    call: Call, rows: Value, weights: Value, bias: Value | None, symmetric: bool
) -> Value | None:
    """Floats times integer weights. The model asks for each row to be quantized by its range."""
    if rows.dtype != FLOAT32 or not weights.info.size:
        return None
    if slots := dict(weights.made_by(ops.BlockGather)):
        form: Any = weights.node.op
        del slots["indices"]
        blocks = ops.BlockFullyConnected(
            call.activation, bits=form.bits, block=form.block, quantize_src=True
        )
        return apply(blocks, rows, **slots, bias=bias)
    if weights.dtype not in BYTES or not weights.info.quantization:
        return None
    weights = signed_weights(weights)
    steps, filters = np.atleast_1d(scales(weights.info)), weights.shape[0]
    if weights.is_constant and steps.size == len(steps):
        bits, codes, _ = packed_codes(weights.data, None)
        if bits == 4:
            blocks = ops.BlockFullyConnected(call.activation, block=None, quantize_src=True)
            own = constant(np.broadcast_to(steps.reshape(-1, 1), (filters, 1)))
            return apply(blocks, rows, weights=codes, scales=own, bias=bias)
    # Weights that are scaled along the depth, or too deep for int32 sums, are multiplied as floats.
    with suppress(ConfigError):
        return dynamic_layer(rows, weights, bias, activation=call.activation, symmetric=symmetric)
    return None


def _fully_connected(call: Call) -> Value:
    _require_exact_sums(call)
    x, weights = call[0], call.ranked(1, 2)
    rows, bias = reshape(x, (-1, weights.shape[1])), _bias(call, 2, x, checks_scale=True)
    symmetric = not call.options["asymmetric_quantize_inputs"]
    result = _dynamic_range(call, rows, weights, bias, symmetric) or _product(
        call, ops.FullyConnected(call.activation), rows, _weights(x, weights), bias
    )
    if not call.options["keep_num_dims"]:
        return result
    return reshape(result, (*x.shape[:-1], weights.shape[0]))


def _matrix_product(call: Call) -> Value:
    op = ops.MatMul(call.options["adj_x"], transpose_rhs=call.options["adj_y"])
    if call.dst.dtype == INT32:
        # For this output LiteRT multiplies the codes as they are, zero points included.
        return apply(op, lhs=quantized_as(call[0], None), rhs=quantized_as(call[1], None))
    return _product(call, op, call[0], _weights(call[0], call[1]))


CONVERTERS: dict[str, Converter] = {
    "BATCH_MATMUL": _matrix_product,
    "CONV_2D": _convolution,
    "CONV_3D": _convolution_3d,
    "Convolution2DTransposeBias": _transposed_with_bias,
    "DEPTHWISE_CONV_2D": _depthwise_convolution,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transposed_convolution,
}
