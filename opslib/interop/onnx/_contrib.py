"""The quantized operators that ONNX Runtime's quantizer adds, in the domain com.microsoft.

Each is a standard operator between conversions, which a pass turns into one quantized operator.
"""

from dataclasses import replace
from functools import partial

from ... import ops
from ..._tensor_info import FLOAT32, OutputInfo
from .._forms import cast, quantized_as
from .._source import supported
from .._values import Value, apply
from . import _elementwise, _layers, _movement, _reductions
from ._call import Call, Converter
from ._quantized import quantization_of

_STANDARD = (
    _elementwise.CONVERTERS | _layers.CONVERTERS | _movement.CONVERTERS | _reductions.CONVERTERS
)


def _real(call: Call, position: int, axis: int = 1) -> Value:
    """Of the codes at ``position``, whose scale and zero point follow them."""
    quantization = quantization_of(call[position + 1], call.optional(position + 2), axis)
    return apply(ops.Dequantize(), quantized_as(call[position], quantization))


def _standard(name: str, call: Call, operands: list[Value | None], scale: int, codes: int) -> Value:
    """The result's scale is the input ``scale``, and its type that of the input ``codes``."""
    supported("channels_last", call.get("channels_last", 0), [0])
    real = _STANDARD[name](replace(call, inputs=operands, opset=call.get("opset", call.opset)))
    assert isinstance(real, Value)
    if call.optional(scale) is None:
        return real
    zero_point = call.optional(scale + 1)
    dst = OutputInfo((zero_point or call[codes]).dtype, quantization_of(call[scale], zero_point, 1))
    return quantized_as(apply(ops.Quantize(), real, dst=dst), None)


def _linear(name: str, count: int, call: Call) -> Value:
    return _standard(name, call, [_real(call, 3 * n) for n in range(count)], 3 * count, 0)


def _concat(call: Call) -> Value:
    return _standard("Concat", call, [_real(call, n) for n in range(2, len(call.inputs), 3)], 0, 2)


def _gemm(call: Call) -> Value:
    codes = call.optional(6)
    bias = codes and cast(codes, FLOAT32) * (call[1] * call[4] * call.get("alpha", 1))
    weights = _real(call, 3, axis=0 if call.get("transB") else 1)
    return _standard("Gemm", call, [_real(call, 0), weights, bias], 7, 0)


_OPERANDS = {
    "Add": 2,
    "AveragePool": 1,
    "GlobalAveragePool": 1,
    "LeakyRelu": 1,
    "Mul": 2,
    "Sigmoid": 1,
    "Softmax": 1,
}

CONVERTERS: dict[str, Converter] = {
    **{f"com.microsoft.QLinear{name}": partial(_linear, name, n) for name, n in _OPERANDS.items()},
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearConcat": _concat,
}
