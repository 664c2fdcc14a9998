"""ONNX's quantized operators. Its tensors are plain integers, with their scales beside them."""

import numpy as np

from ... import ops
from ..._tensor_info import FLOAT32, INT32, QUANTIZED, UINT8, OutputInfo, QuantizationInfo
from .. import _forms as forms
from .._forms import activate, cast, quantized_as
from .._values import Value, apply, constant
from ._call import Call, Converter, dtype_of
from ._layers import convolve


def quantization_of(scale: Value, zero_point: Value | None, axis: int) -> QuantizationInfo:
    zeros = np.ravel(0 if zero_point is None else zero_point.data)
    if scale.info.size == 1 == zeros.size:
        return QuantizationInfo(scale.data.item(), zeros[0])
    return QuantizationInfo(np.squeeze(scale.data).astype(FLOAT32), zeros, axis)


def _fixed_quantization(call: Call) -> QuantizationInfo | None:
    """None if the scales are blocked, computed or out of the ordinary."""
    scale, zero_point = call[1], call.optional(2)
    if call.get("block_size") or not all(x.is_constant for x in (scale, zero_point) if x):
        return None
    if scale.dtype != FLOAT32 or not (np.isfinite(scale.data) & (scale.data > 0)).all():
        return None
    return quantization_of(scale, zero_point, call.get("axis", 1))


def _spread(parameter: Value, call: Call) -> Value:
    """A scale or a zero point, shaped to meet each element."""
    x, axis = call[0], call.get("axis", 1)
    if block := call.get("block_size"):
        blocks = constant(np.arange(x.shape[axis]) // block)
        return apply(ops.Gather(axis), parameter, indices=blocks)
    single = parameter.info.size == 1
    return forms.reshape(parameter, ()) if single else forms.along(parameter, axis, x.ndim)


def _quantize(call: Call) -> Value:
    x, zero_point, code = call[0], call.optional(2), call.get("output_dtype")
    dtype = zero_point.dtype if zero_point else dtype_of(code) if code else UINT8
    if quantization := _fixed_quantization(call):
        codes = apply(ops.Quantize(), cast(x, FLOAT32), dst=OutputInfo(dtype, quantization))
        return quantized_as(codes, None)
    scale = _spread(call[1], call)
    steps = cast(activate("round", cast(x, scale.dtype) / scale), FLOAT32)
    return cast(steps + cast(_spread(zero_point, call), FLOAT32) if zero_point else steps, dtype)


def _dequantize(call: Call) -> Value:
    x, zero_point, code = call[0], call.optional(2), call.get("output_dtype")
    dtype = dtype_of(code) if code else call[1].dtype
    if x.dtype in (*QUANTIZED, INT32) and (quantization := _fixed_quantization(call)):
        return cast(apply(ops.Dequantize(), quantized_as(x, quantization)), dtype)
    steps = cast(x, INT32) - cast(_spread(zero_point, call), INT32) if zero_point else x
    return cast(cast(steps, FLOAT32) * cast(_spread(call[1], call), FLOAT32), dtype)


def _dynamic_quantize(call: Call) -> list[Value]:
    x = call[0]
    low, high = (apply(ops.Reduce(kind), x).combined(kind, 0) for kind in ("min", "max"))
    scale = forms.select(forms.compare("greater", high, low), (high - low) / 255, 1)
    zero_point = activate("round", activate("neg", low) / scale)
    return [cast(activate("round", x / scale) + zero_point, UINT8), scale, cast(zero_point, UINT8)]


def _linear_operands(call: Call, weights_axis: int) -> tuple[Value, Value, OutputInfo]:
    src = quantized_as(call[0], quantization_of(call[1], call[2], 1))
    weights = quantized_as(call[3], quantization_of(call[4], call[5], weights_axis))
    return src, weights, OutputInfo(call[7].dtype, quantization_of(call[6], call[7], 1))


def _linear_convolution(call: Call) -> Value:
    src, weights, dst = _linear_operands(call, 0)
    return quantized_as(convolve(call, src, weights, call.optional(8), dst), None)


def _linear_product(call: Call) -> Value:
    lhs, rhs, dst = _linear_operands(call, -1)
    return quantized_as(apply(ops.MatMul(), lhs=lhs, rhs=rhs, dst=dst), None)


def _integer_sums(call: Call, is_convolution: bool) -> Value:
    """``(x - a) (w - b)``, multiplied out so that zero points may be computed or per channel."""
    x, weights, x_zero, weights_zero = call[0], call[1], call.optional(2), call.optional(3)

    def product(lhs: Value, rhs: Value) -> Value:
        if is_convolution:
            return convolve(call, lhs, rhs, None)
        return apply(ops.MatMul(), lhs=lhs, rhs=rhs)

    def ones(like: Value) -> Value:
        return forms.filled(like.shape, constant(1, like.dtype))

    def centered_by_weights(lhs: Value) -> Value:
        if weights_zero is None or (weights_zero.is_constant and not weights_zero.data.any()):
            return product(lhs, weights)
        if weights_zero.is_constant and weights_zero.info.size == 1:
            return product(
                lhs, quantized_as(weights, QuantizationInfo(1, weights_zero.data.item()))
            )
        zeros = forms.along(weights_zero, 1, x.ndim) if is_convolution else weights_zero
        return product(lhs, weights) - product(lhs, ones(weights)) * cast(zeros, INT32)

    if x_zero is None:
        return centered_by_weights(x)
    if is_convolution or x.ndim < 2:
        return centered_by_weights(x) - centered_by_weights(ones(x)) * cast(x_zero, INT32)
    zeros = forms.reshape(x_zero, (-1, 1)) if x_zero.ndim == 1 else x_zero
    one_row = forms.filled((1, x.shape[-1]), constant(1, x.dtype))
    return centered_by_weights(x) - centered_by_weights(one_row) * cast(zeros, INT32)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": lambda call: _integer_sums(call, True),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": lambda call: _integer_sums(call, False),
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantize,
}
