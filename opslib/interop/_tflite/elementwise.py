"""TFLite's element-wise operators."""

from functools import partial
from typing import Any

from ... import ops
from ..._tensor_info import FLOAT32
from .._forms import activate, along, cast, combine_all, compare, quantized_as, wrapping_cast
from .._values import Value, apply
from .call import Call, Converter

_SAME_NAMES = (
    "abs ceil cos elu exp floor hard_swish log logistic neg relu relu6 round rsqrt sign sin sqrt "
    "square tanh"
)
_KINDS = {
    "BITWISE_XOR": "xor",
    "FLOOR_MOD": "mod",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "POW": "pow",
    "PRELU": "prelu",
    "RIGHT_SHIFT": "shift_right",
    "SQUARED_DIFFERENCE": "squared_difference",
}
_RELATIONS = "equal", "greater", "greater_equal", "less", "less_equal", "not_equal"


def _activation(function: Any, call: Call, **settings: float) -> Value:
    return call.apply(ops.Activation(function, **settings), call[0])


def _binary(kind: Any, call: Call, activation: Any = None) -> Value:
    return call.apply(ops.Binary(kind, activation=activation), lhs=call[0], rhs=call[1])


def _arithmetic(kind: str, call: Call) -> Value:
    truncates = kind == "div" and call[0].dtype.kind != "f" and not call[0].info.quantization
    return _binary("trunc_div" if truncates else kind, call, call.activation)


def _floor_divide(call: Call) -> Value:
    quotient = call[0] / call[1]
    return activate("floor", quotient) if quotient.dtype.kind == "f" else quotient


def _comparison(relation: str, call: Call) -> Value:
    return compare(relation, call[0], call[1])


def _select(call: Call, *, by_rows: bool) -> Value:
    condition = along(call[0], 0, call[1].ndim) if by_rows and call[0].ndim == 1 else call[0]
    return call.apply(ops.Select(), condition=condition, lhs=call[1], rhs=call[2])


def dequantized(x: Value) -> Value:
    return apply(ops.Dequantize(), x) if x.info.quantization else cast(x, FLOAT32)


CONVERTERS: dict[str, Converter] = {
    **{name.upper(): partial(_activation, name) for name in _SAME_NAMES.split()},
    **{kind.upper(): partial(_arithmetic, kind) for kind in ("add", "sub", "mul", "div")},
    **{name: partial(_binary, kind) for name, kind in _KINDS.items()},
    **{relation.upper(): partial(_comparison, relation) for relation in _RELATIONS},
    "ADD_N": lambda call: combine_all("add", call.operands),
    "CAST": lambda call: wrapping_cast(
        quantized_as(call[0], None), call.outputs[0].dtype or FLOAT32
    ),
    "DEQUANTIZE": lambda call: dequantized(call[0]),
    "FLOOR_DIV": _floor_divide,
    "GELU": lambda call: _activation("gelu_tanh" if call.option("Approximate") else "gelu", call),
    "LEAKY_RELU": lambda call: _activation("leaky_relu", call, alpha=call.option("Alpha")),
    "LOGICAL_NOT": lambda call: call[0].combined("xor", True),
    "QUANTIZE": lambda call: call.apply(ops.Quantize(), call[0]),
    "RELU_0_TO_1": partial(_activation, "clamp", min=0, max=1),
    "RELU_N1_TO_1": partial(_activation, "relu1"),
    "SELECT": partial(_select, by_rows=True),
    "SELECT_V2": partial(_select, by_rows=False),
}
