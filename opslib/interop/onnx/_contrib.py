"""ONNX Runtime's own operators, in the domain com.microsoft.

Its quantized operators are here. Most are a standard operator between conversions, which a pass
turns into one operator.
"""

from dataclasses import replace
from functools import partial

from onnx import AttributeProto

from opslib import ops
from opslib._core.tensor_info import BOOL, BYTES, FLOAT32, FLOATS, INT32, QUANTIZED, OutputInfo
from .._ir.forms import permute, quantized_as
from .._ir.values import Value, apply
from . import (
    _attention,
    _blocks,
    _decoding,
    _elementwise,
    _fusions,
    _movement,
    _normalization,
    _pooling,
    _products,
    _quantization,
    _recurrent,
)
from ._call import Call, Converter
from ._quantization import has_one_zero_point, linear_operands, quantization_of, rescaled_product
from ._schemas import Attribute, Input, Schema, standard_schema

DOMAIN = "com.microsoft"

_STANDARD = (
    _elementwise.CONVERTERS | _movement.CONVERTERS | _normalization.CONVERTERS | _pooling.CONVERTERS
)


def _dequantized(call: Call, position: int) -> Value:
    """Dequantizes the input at ``position``. The next two are its scale and zero point."""
    quantization = quantization_of(call[position + 1], call.optional(position + 2), 1)
    return apply(ops.Dequantize(), quantized_as(call[position], quantization))


def _standard(name: str, call: Call, operands: list[Value | None], scale: int, codes: int) -> Value:
    """Applies a standard operator, and quantizes with input ``scale`` to input ``codes``' type."""
    inner = replace(call, inputs=operands, opset=call.get("opset", call.opset), read=set())
    real = _STANDARD[name](inner)
    assert isinstance(real, Value)
    call.read |= inner.read & call.attributes.keys()
    dst = OutputInfo(call[codes].dtype, quantization_of(call[scale], call.optional(scale + 1), 1))
    return quantized_as(apply(ops.Quantize(), real, dst=dst), None)


def _linear(name: str, count: int, call: Call) -> Value:
    return _standard(name, call, [_dequantized(call, 3 * n) for n in range(count)], 3 * count, 0)


def _concat(call: Call) -> Value:
    return _standard(
        "Concat", call, [_dequantized(call, n) for n in range(2, len(call.inputs), 3)], 0, 2
    )


def _where(call: Call) -> Value:
    return _standard("Where", call, [call[0], _dequantized(call, 1), _dequantized(call, 4)], 7, 1)


def _gemm(call: Call) -> Value:
    lhs, rhs, bias = call.ranked(0, 2, 2), call.ranked(3, 2, 2), call.optional(6)
    flips, alpha = (call.flag("transA"), call.flag("transB")), call.get("alpha")
    lhs_order, rhs_order = ((1, 0) if flip else (0, 1) for flip in flips)
    is_vector = bias is None or bias.shape == (rhs.shape[rhs_order[1]],)
    if alpha != 1 or not (is_vector and call.optional(7) and has_one_zero_point(call)):
        operands = permute(lhs, lhs_order), permute(rhs, rhs_order)
        return rescaled_product(call, operands, bias, 7, gain=alpha)
    lhs, rhs, dst = linear_operands(call, rhs_order[1], 7)
    src, weights = permute(lhs, lhs_order), permute(rhs, rhs_order[::-1])
    return quantized_as(apply(ops.FullyConnected(), src, weights=weights, bias=bias, dst=dst), None)


def _scaling(name: str, variable: str = "T") -> list[Input]:
    return [
        Input(f"{name}_scale", "scale", [FLOAT32]),
        Input(f"{name}_zero_point", variable, BYTES, is_optional=True),
    ]


def _codes(name: str, variable: str = "T") -> list[Input]:
    return [Input(name, variable, BYTES), *_scaling(name, variable)]


def _integer(default: int | None = None) -> Attribute:
    return Attribute(AttributeProto.INT, default, is_required=default is None)


# The attributes of each operator that QLinear<name> applies to a single input.
_UNARY = {
    "AveragePool": {**standard_schema("AveragePool", 19).attributes, "channels_last": _integer(0)},
    "GlobalAveragePool": {"channels_last": _integer(0)},
    "LeakyRelu": standard_schema("LeakyRelu", 16).attributes,
    "Sigmoid": {},
    "Softmax": {"axis": _integer(-1), "opset": _integer()},
}
_BINARY = Schema([*_codes("A"), *_codes("B"), *_scaling("C")], {})
_SCALE = Input("scale", "F", FLOATS)
_ZERO_POINT = Input("zero_point", "T", (*QUANTIZED, INT32), is_optional=True)

# The onnx package has no schemas of this domain. These follow ONNX Runtime's.
_OPERATORS: dict[str, tuple[Converter, Schema]] = {
    **_attention.CONTRIB,
    **_blocks.CONTRIB,
    **_decoding.CONTRIB,
    **_fusions.CONTRIB,
    **_products.CONTRIB,
    **_recurrent.CONTRIB,
    **{
        f"QLinear{name}": (partial(_linear, name, 1), Schema([*_codes("X"), *_scaling("Y")], given))
        for name, given in _UNARY.items()
    },
    "DequantizeLinear": (
        _quantization.CONVERTERS["DequantizeLinear"],
        Schema([Input("x", "T", _ZERO_POINT.dtypes), _SCALE, _ZERO_POINT], {"axis": _integer(1)}),
    ),
    "QGemm": (
        _gemm,
        Schema(
            [*_codes("A", "TA"), *_codes("B", "TB"), Input("C", "TC", [INT32], is_optional=True)]
            + [x._replace(is_optional=True) for x in _scaling("Y")],
            {
                "alpha": Attribute(AttributeProto.FLOAT, 1.0),
                "transA": _integer(0),
                "transB": _integer(0),
            },
        ),
    ),
    "QLinearAdd": (partial(_linear, "Add", 2), _BINARY),
    "QLinearConcat": (
        _concat,
        Schema([*_scaling("Y"), *_codes("X")], {"axis": _integer()}, repeated=3),
    ),
    "QLinearMul": (partial(_linear, "Mul", 2), _BINARY),
    "QLinearWhere": (
        _where,
        Schema([Input("condition", "B", [BOOL]), *_codes("X"), *_codes("Y"), *_scaling("Z")], {}),
    ),
    "QuantizeLinear": (
        _quantization.CONVERTERS["QuantizeLinear"],
        Schema([Input("x", "F", FLOATS), _SCALE, _ZERO_POINT], {"axis": _integer(1)}),
    ),
}

_NAMED = {f"{DOMAIN}.{name}": pair for name, pair in _OPERATORS.items()}
# ONNX Runtime puts this one in the standard domain, where ONNX does not define it.
_NAMED["SimplifiedLayerNormalization"] = _fusions.SIMPLIFIED_NORM

CONVERTERS = {name: converter for name, (converter, _) in _NAMED.items()}
SCHEMAS = {name: schema for name, (_, schema) in _NAMED.items()}
