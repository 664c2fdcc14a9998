"""TFLite's element-wise operators."""

from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, kind_of
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import activate, cast, combine_all, compare, quantized_as, widened
from .._ir.values import Value, apply
from .call import Call, Converter

_SAME_NAMES = (
    "abs ceil cos elu exp floor hard_swish log logistic relu relu6 round rsqrt sign sin sqrt "
    "square tanh"
)
_RELATIONS = "equal", "greater", "greater_equal", "less", "less_equal", "not_equal"


def _activation(function: Any, call: Call, **settings: float) -> Value:
    return call.apply(ops.Activation(function, **settings), call[0])


def _require_defined(kind: str, rhs: Value) -> None:
    """Refuses a constant integer divisor of 0 or negative exponent, as LiteRT fails on them."""
    if rhs.is_constant and rhs.dtype.kind in "iu" and not rhs.info.quantization:
        if kind == "pow" and (rhs.data < 0).any():
            raise ModelError("an integer exponent is negative")
        if kind != "pow" and not rhs.data.all():
            raise ModelError("an integer divisor is 0")


def _binary(kind: Any, call: Call, activation: Any = None) -> Value:
    if kind in ("trunc_div", "mod", "pow"):
        _require_defined(kind, call[1])
    return call.apply(ops.Binary(kind, activation=activation), lhs=call[0], rhs=call[1])


def _arithmetic(kind: str, call: Call) -> Value:
    truncates = kind == "div" and kind_of(call[0].dtype) != "f" and not call[0].info.quantization
    return _binary("trunc_div" if truncates else kind, call, call.activation)


def _min_or_max(kind: str, call: Call) -> Value:
    return call.as_output(0).combined(kind, call.as_output(1))


def _codes(call: Call) -> tuple[Value, Value]:
    return quantized_as(call[0], None), quantized_as(call[1], None)


def _unscaled(convert: Converter, call: Call) -> Any:
    """LiteRT computes on the codes, which is right only if they have one symmetric scale."""
    found = {x.info.quantization for x in call.operands} | {call.dst.quantization}
    if len(found) > 1 or any(x and np.any(x.zero_point) for x in found):
        raise ModelError("its tensors must have the same scale, and the zero point 0")
    return convert(call)


def _sum(call: Call) -> Value:
    dtype = call[0].dtype
    return cast(combine_all("add", [*map(widened, call.operands)]), dtype)


def _floor_divide(call: Call) -> Value:
    lhs, rhs = widened(call[0]), widened(call[1])
    _require_defined("div", rhs)
    quotient = lhs / rhs
    if kind_of(quotient.dtype) != "f":
        return quotient
    # Division may round a quotient up to a whole number. The exact remainder reveals that.
    floor, fraction = activate("floor", quotient), lhs.combined("mod", rhs) / rhs
    is_whole = compare("equal", floor, quotient)
    rounded_up = is_whole.combined("and", compare("greater", fraction, 0.5))
    return cast(floor - cast(rounded_up, FLOAT32), call[0].dtype)


def _right_shift(call: Call) -> Value:
    x, count = _codes(call)
    return x.combined("shift_right", activate("clamp", count, min=0, max=8 * x.dtype.itemsize - 1))


def _cast(call: Call) -> Value:
    call.require_type("in_data_type", call[0].dtype)
    call.require_type("out_data_type", call.outputs[0].dtype)
    return forms.wrapping_cast(quantized_as(call[0], None), call.outputs[0].dtype)


def _comparison(relation: str, call: Call) -> Value:
    return compare(relation, call[0], call[1])


def _select(call: Call, *, by_rows: bool) -> Value:
    condition = forms.along(call[0], 0, call[1].ndim) if by_rows and call[0].ndim == 1 else call[0]
    return apply(ops.Select(), condition=condition, lhs=call.as_output(1), rhs=call.as_output(2))


CONVERTERS: dict[str, Converter] = {
    **{name.upper(): partial(_activation, name) for name in _SAME_NAMES.split()},
    **{kind.upper(): partial(_arithmetic, kind) for kind in ("add", "sub", "mul", "div")},
    **{kind.upper(): partial(_binary, kind) for kind in ("pow", "prelu", "squared_difference")},
    **{f"LOGICAL_{kind.upper()}": partial(_binary, kind) for kind in ("and", "or")},
    **{relation.upper(): partial(_comparison, relation) for relation in _RELATIONS},
    "ADD_N": _sum,
    "BITWISE_XOR": lambda call: combine_all("xor", _codes(call)),
    "CAST": _cast,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": partial(_unscaled, partial(_binary, "mod")),
    "GELU": lambda call: _activation("gelu_tanh" if call.options["approximate"] else "gelu", call),
    "LEAKY_RELU": lambda call: _activation("leaky_relu", call, alpha=call.options["alpha"]),
    "LOGICAL_NOT": lambda call: call[0].combined("xor", True),
    "MAXIMUM": partial(_min_or_max, "max"),
    "MINIMUM": partial(_min_or_max, "min"),
    "NEG": partial(_unscaled, partial(_activation, "neg")),
    "RELU_0_TO_1": partial(_activation, "clamp", min=0, max=1),
    "RELU_N1_TO_1": partial(_activation, "relu1"),
    "RIGHT_SHIFT": _right_shift,
    "SELECT": partial(_select, by_rows=True),
    "SELECT_V2": partial(_select, by_rows=False),
}
