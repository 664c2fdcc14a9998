"""The type rules that convolution, fully connected and matrix products share."""

from collections.abc import Sequence

import numpy as np

from opslib._core.operator import Operator
from opslib._core.tensor_info import (
    BYTES,
    FLOAT32,
    FLOATS,
    INT16,
    INT32,
    OutputInfo,
    TensorInfo,
    is_per_channel,
    scales,
    zero_points,
)
from ._checks import channels_last, names, quantized_result, require_rank, require_type

# With fewer channels or filters than this, no backend uses Winograd's algorithm.
WINOGRAD_CHANNELS = 16


def require_filters(
    op: Operator, src: TensorInfo, weights: TensorInfo, layout: str, groups: int
) -> None:
    """Requires ``src`` to be images, and ``weights`` to be filters that match their channels."""
    order = layout.upper().replace("N", "O").replace("C", "I")
    require_rank(op, "src", src, len(layout), layout.upper())
    require_rank(op, "weights", weights, len(layout), order)
    channels = channels_last(src.shape, layout)[-1]
    filters, *window, depth = channels_last(weights.shape, layout)
    if channels % groups or filters % groups:
        expected = f"a divisor of the {channels} input and the {filters} output channels"
        raise op._error("groups", expected=expected, got=groups)
    if depth * groups != channels:
        expected = (
            f"{order} with I = {channels // groups}, for {channels} input channels and {groups=}"
        )
        raise op._error("weights", expected=expected, got=weights)
    if not all(window):
        raise op._error("weights", expected="at least one cell high and wide", got=weights)


def product_result(
    op: Operator,
    src: TensorInfo,
    weights: TensorInfo,
    bias: TensorInfo | None,
    dst: OutputInfo,
    shape: Sequence[int],
    terms: int,
    channel_axis: int | None = 0,
    *,
    mixes_floats: bool = False,
) -> TensorInfo:
    """Checks the types and gives the output's info. Each output is a sum of ``terms`` products.

    ``channel_axis`` is the axis of ``weights`` along which they may be quantized per channel.
    With ``mixes_floats``, float32 may be multiplied by 16-bit weights.
    """
    src_slot, weights_slot = op._slots.inputs[:2]
    require_type(op, src_slot, src, plain=FLOATS + BYTES, quantized=BYTES)
    if bias is not None:
        _check_bias(op, src, weights, bias)
    if src.dtype in FLOATS:
        plain_weights = FLOATS if src.dtype == FLOAT32 and mixes_floats else (src.dtype,)
        require_type(op, weights_slot, weights, plain=plain_weights, quantized=())
        return TensorInfo(shape, src.dtype)

    require_exact_sums(op, src, weights, terms, channel_axis)
    plain = src.quantization is None or weights.quantization is None
    if dst.dtype == INT32 or (plain and dst == OutputInfo()):
        if (activation := getattr(op, "activation", None)) is not None:
            raise op._error("activation", expected="None for an int32 dst", got=activation)
        return TensorInfo(shape, INT32)
    if plain:
        expected = f"int32, unless both {src_slot} and {weights_slot} have a quantization"
        raise op._error("dst", expected=expected, got=dst)
    if dst.dtype in FLOATS:
        return TensorInfo(shape, dst.dtype)
    request = OutputInfo(src.dtype if dst.dtype is None else dst.dtype, dst.quantization)
    return quantized_result(op, shape, request, (*BYTES, INT16))


def require_exact_sums(
    op: Operator, src: TensorInfo, weights: TensorInfo, terms: int, channel_axis: int | None = 0
) -> None:
    _check_integer_weights(op, slot := op._slots.inputs[1], weights, channel_axis)
    if terms > (most := (2**31 - 1) // largest_product(src, weights)):
        expected = f"at most {most} deep, or its sums could overflow int32"
        raise op._error(slot, expected=expected, got=terms)


def _check_integer_weights(
    op: Operator, slot: str, weights: TensorInfo, channel_axis: int | None
) -> None:
    if weights.dtype not in BYTES:
        raise op._error(slot, expected=f"{names(BYTES)}, as the input has 8 bits", got=weights)
    if not is_per_channel(weights):
        return
    assert weights.quantization is not None
    if weights.quantization.axis != channel_axis or np.unique(zero_points(weights)).size > 1:
        expected = "quantized per tensor, or per output channel with one zero point for all"
        raise op._error(slot, expected=expected, got=weights)


def _check_bias(op: Operator, src: TensorInfo, weights: TensorInfo, bias: TensorInfo) -> None:
    wanted = TensorInfo(weights.shape[:1], src.dtype if src.dtype in FLOATS else INT32)
    if (bias.shape, bias.dtype) != (wanted.shape, wanted.dtype):
        raise op._error("bias", expected=repr(wanted), got=bias)
    if bias.quantization is None:
        return
    # Converters round this product in their own ways, so only a gross mismatch is refused.
    product = scales(weights).astype(np.float64).ravel() * float(scales(src))
    if zero_points(bias).any() or not np.allclose(scales(bias), product, rtol=0.01, atol=0):
        expected = "at the scale of src times that of weights, or without a quantization"
        raise op._error("bias", expected=expected, got=bias)


def largest_product(src: TensorInfo, weights: TensorInfo) -> int:
    """The largest magnitude of an input times a weight, each less its zero point."""
    return _largest_magnitude(src) * _largest_magnitude(weights)


def _largest_magnitude(info: TensorInfo) -> int:
    codes, zero_point = np.iinfo(info.dtype), common_zero_point(info)
    return max(codes.max - zero_point, zero_point - codes.min)


def common_zero_point(info: TensorInfo) -> int:
    zeros = zero_points(info)
    return int(zeros.flat[0]) if zeros.size else 0
