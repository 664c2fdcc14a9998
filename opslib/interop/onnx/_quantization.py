"""ONNX's quantized operators. Its tensors are plain integers, with their scales beside them."""

from functools import partial

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import (
    BYTES,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    QUANTIZED,
    UINT8,
    DType,
    OutputInfo,
    QuantizationInfo,
)
from opslib._errors import ModelError
from .._ir import forms
from .._ir.blocks import LEAST_BLOCK, real_matrix
from .._ir.forms import activate, axis_in, cast, quantized_as
from .._ir.values import Value, apply, constant
from .._source import supported
from ._call import Call, Converter, require_broadcast
from ._products import convolve
from ._tensors import dtype_of


def quantization_of(scale: Value, zero_point: Value | None, axis: int) -> QuantizationInfo:
    zeros = np.ravel(0 if zero_point is None else zero_point.data)
    if scale.info.size == 1 == zeros.size:
        return QuantizationInfo(scale.data.item(), zeros[0])
    return QuantizationInfo(np.squeeze(scale.data).astype(FLOAT32), zeros, axis)


def _static_quantization(call: Call) -> QuantizationInfo | None:
    """Returns None unless the scales are constant, positive float32, per tensor or per axis."""
    scale, zero_point, axis = call[1], call.optional(2), call.get("axis", 1)
    if call.get("block_size") or not all(x.is_constant for x in (scale, zero_point) if x):
        return None
    if scale.dtype != FLOAT32 or not (np.isfinite(scale.data) & (scale.data > 0)).all():
        return None
    return quantization_of(scale, zero_point, axis)


def _broadcastable(parameter: Value, call: Call) -> Value:
    """Shapes a scale or a zero point so that it broadcasts against the node's first input."""
    x, axis = call[0], call.get("axis", 1)
    if not (block := call.get("block_size")):
        return _per_channel(parameter, x, axis)
    axis = axis_in(axis, x.ndim)
    shape = tuple(ceil_div(n, block) if at == axis else n for at, n in enumerate(x.shape))
    if block < 0 or parameter.shape != shape:
        raise ModelError(f"blocks of {block} in {x.shape} do not match the shape {parameter.shape}")
    return apply(ops.Gather(axis), parameter, indices=constant(np.arange(x.shape[axis]) // block))


def _per_channel(parameter: Value, x: Value, axis: int) -> Value:
    if parameter.info.size == 1:
        return forms.reshape(parameter, ())
    require_broadcast(shaped := forms.along(parameter, axis, x.ndim), x.shape)
    return shaped


def _quantize(call: Call) -> Value:
    # saturate concerns only the 8-bit floats, which are not supported.
    call.ignore("saturate")
    x, zero_point, code = call[0], call.optional(2), call.get("output_dtype")
    dtype = dtype_of(code) if code else zero_point.dtype if zero_point else UINT8
    if zero_point and zero_point.dtype != dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    if dtype not in QUANTIZED:
        raise ModelError(f"quantizing to {dtype} is not supported")
    precision = dtype_of(call.get("precision")) if call.get("precision") else FLOAT32
    supported("precision", precision.name, [x.name for x in FLOATS])
    if (quantization := _static_quantization(call)) and precision == FLOAT32:
        codes = apply(ops.Quantize(), cast(x, FLOAT32), dst=OutputInfo(dtype, quantization))
        return quantized_as(codes, None)
    scale = cast(_broadcastable(call[1], call), precision)
    steps = cast(activate("round", cast(x, precision) / scale), FLOAT32)
    return cast(
        steps + cast(_broadcastable(zero_point, call), FLOAT32) if zero_point else steps, dtype
    )


def _blocked_matrix(call: Call, dtype: DType) -> Value | None:
    x, scale, zero_point, block = call[0], call[1], call.optional(2), call.get("block_size") or 0
    is_stored = all(y.is_constant for y in (x, scale, zero_point) if y)
    if not is_stored or x.ndim != 2 or x.dtype not in BYTES or not x.info.size:
        return None
    if not LEAST_BLOCK <= block <= 2**24 or max(x.shape) > 2**24:
        return None
    order = (0, 1) if axis_in(call.get("axis", 1), 2) else (1, 0)
    codes, scale = (
        x.data.transpose(order),
        forms.permute(scale, order) if scale.ndim == 2 else scale,
    )
    if scale.shape != (len(codes), ceil_div(codes.shape[1], block)) or (
        zero_point and zero_point.shape != call[1].shape
    ):
        return None
    zeros = zero_point.data.transpose(order) if zero_point else None
    return forms.permute(real_matrix(codes, scale, zeros, block, dtype), order)


def _dequantize(call: Call) -> Value:
    x, zero_point, code = call[0], call.optional(2), call.get("output_dtype")
    dtype = dtype_of(code) if code else call[1].dtype
    supported("the output type", dtype.name, [x.name for x in FLOATS])
    if x.dtype in (*QUANTIZED, INT32) and (quantization := _static_quantization(call)):
        return cast(apply(ops.Dequantize(), quantized_as(x, quantization)), dtype)
    if matrix := _blocked_matrix(call, dtype):
        return matrix
    wide = INT64 if x.dtype == INT32 else INT32
    steps = cast(x, wide) - cast(_broadcastable(zero_point, call), wide) if zero_point else x
    return cast(cast(steps, FLOAT32) * cast(_broadcastable(call[1], call), FLOAT32), dtype)


def dynamic_quantize(call: Call) -> list[Value]:
    x = call[0]
    low, high = (apply(ops.Reduce(kind), x).combined(kind, 0) for kind in ("min", "max"))
    scale = forms.select(forms.compare("greater", high, low), (high - low) / 255, 1)
    zero_point = activate("round", activate("neg", low) / scale)
    return [cast(activate("round", x / scale) + zero_point, UINT8), scale, cast(zero_point, UINT8)]


def integer_sums(
    x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None, layer: Call | None
) -> Value:
    """Expands ``(x - x_zero) (weights - weights_zero)``, to allow any form of zero point.

    The product is the convolution that ``layer`` describes, or else a matrix product.
    """
    product = partial(convolve, layer, bias=None) if layer else forms.matmul

    def ones(like: Value) -> Value:
        return forms.filled(like.shape, constant(1, like.dtype))

    def centered_by_weights(lhs: Value) -> Value:
        if weights_zero is None or (weights_zero.is_constant and not weights_zero.data.any()):
            return product(lhs, weights)
        if weights_zero.is_constant and weights_zero.info.size == 1:
            quantization = QuantizationInfo(1, weights_zero.data.item())
            return product(lhs, quantized_as(weights, quantization))
        sums = product(lhs, weights)
        zeros = _per_channel(weights_zero, sums, 1) if layer else weights_zero
        return minus_offset(sums, product(lhs, ones(weights)), zeros)

    def minus_offset(sums: Value, totals: Value, zeros: Value) -> Value:
        zeros = forms.reshape(zeros, ()) if zeros.info.size == 1 else zeros
        require_broadcast(zeros, sums.shape)
        return sums - totals * cast(zeros, INT32)

    sums = centered_by_weights(x)
    if x_zero is None:
        return sums
    if layer or min(x.ndim, weights.ndim) < 2:
        return minus_offset(sums, centered_by_weights(ones(x)), forms.reshape(x_zero, ()))
    zeros = forms.reshape(x_zero, (-1, 1)) if x_zero.ndim == 1 else x_zero
    one_row = forms.filled((1, x.shape[-1]), constant(1, x.dtype))
    return minus_offset(sums, centered_by_weights(one_row), zeros)


def _integer_product(is_convolution: bool, call: Call) -> Value:
    layer = call if is_convolution else None
    return integer_sums(call[0], call[1], call.optional(2), call.optional(3), layer)


def has_one_zero_point(call: Call) -> bool:
    """Whether all channels of the weights share a zero point, as opslib's products require."""
    return np.unique(call[5].data).size == 1


def linear_operands(call: Call, weights_axis: int, scale: int) -> tuple[Value, Value, OutputInfo]:
    """Returns a QLinear node's quantized operands, and its output, scaled by input ``scale``."""
    src = quantized_as(call[0], quantization_of(call[1], call[2], 1))
    weights = quantized_as(call[3], quantization_of(call[4], call[5], weights_axis))
    zero_point = call[scale + 1]
    return src, weights, OutputInfo(zero_point.dtype, quantization_of(call[scale], zero_point, 1))


def rescaled_product(
    call: Call,
    operands: tuple[Value, Value],
    bias: Value | None,
    scale: int,
    *,
    is_convolution: bool = False,
    gain: float = 1,
) -> Value:
    """Computes exact integer sums, then rescales them: to floats if input ``scale`` is absent."""
    sums = integer_sums(*operands, call[2], call[5], call if is_convolution else None)
    axis = 1 if is_convolution else -1
    if bias is not None:
        bias = _per_channel(bias, sums, 1) if is_convolution else bias
        require_broadcast(bias, sums.shape)
        sums = cast(sums, INT64) + cast(bias, INT64)
    with np.errstate(all="ignore"):
        unit = call[4].data.astype(np.float64) * call.number(1) * gain / call.number(scale, "", 1)
        steps = cast(sums, FLOAT32) * _per_channel(constant(unit, FLOAT32), sums, axis)
    if call.optional(scale) is None:
        return steps
    return cast(activate("round", steps) + call.number(scale + 1), call[scale + 1].dtype)


def _linear_convolution(call: Call) -> Value:
    if not has_one_zero_point(call):
        return rescaled_product(call, (call[0], call[3]), call.optional(8), 6, is_convolution=True)
    src, weights, dst = linear_operands(call, 0, 6)
    return quantized_as(convolve(call, src, weights, call.optional(8), dst), None)


def _linear_product(call: Call) -> Value:
    if not has_one_zero_point(call):
        return rescaled_product(call, (call[0], call[3]), None, 6)
    return quantized_as(forms.matmul(*linear_operands(call, -1, 6)), None)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": partial(_integer_product, True),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": partial(_integer_product, False),
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantize,
}
