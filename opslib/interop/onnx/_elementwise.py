"""ONNX's element-wise operators."""

import math
from functools import partial
from typing import Any

import ml_dtypes

from opslib import ops
from opslib._core.tensor_info import BOOL, FLOAT32, FLOATS, INT64, UINT8, UINT64, kind_of
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import activate, cast, combine_all, compare, filled, reshape, select, wrapping_cast
from .._ir.values import Value, apply, constant
from . import _integers
from ._call import Call, Converter, in_float32
from ._tensors import dtype_of

# opslib knows most of these operators by the same name in lower case.
_SAME_NAMES = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Expm1 Floor Log Log1p
    Reciprocal Relu Round Sign Sin Sinh Sqrt Tan Tanh"""
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAMES.split()},
    "HardSigmoid": "hard_sigmoid",
    "HardSwish": "hard_swish",
    "LeakyRelu": "leaky_relu",
    "Sigmoid": "logistic",
    "Softplus": "softplus",
    "Swish": "swish",
}

_KINDS = {
    **{name: name.lower() for name in ("Add", "Max", "Min", "Mul", "PRelu", "Sub")},
    **{prefix + name: name.lower() for prefix in ("", "Bitwise") for name in ("And", "Or", "Xor")},
}

_RELATIONS = {
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
}


def _activation(function: str, call: Call) -> Value:
    settings = {name: call.get(name) for name in ("alpha", "beta")}
    return activate(function, call[0], **settings)


def _combination(kind: str, call: Call) -> Value:
    return combine_all(kind, call.operands)


def _comparison(relation: str, call: Call) -> Value:
    return compare(relation, call[0], call[1])


def _sum(call: Call) -> Value:
    add = partial(_combination, "add")
    return in_float32(add, call) if len(call.inputs) > 2 else add(call)


def _negative(x: Value) -> Value:
    """The lowest integer wraps to itself, where opslib's own negation would saturate."""
    return activate("neg", x) if kind_of(x.dtype) == "f" else constant(0, x.dtype) - x


def _absolute(x: Value) -> Value:
    return x.combined("max", _negative(x)) if x.dtype.kind == "i" else activate("abs", x)


def _cast(call: Call) -> Value:
    # These two attributes concern only the 8-bit floats, which are not supported.
    call.ignore("saturate", "round_mode")
    like = call.optional(1)
    return wrapping_cast(call[0], like.dtype if like else dtype_of(call.get("to")))


def _bit_cast(call: Call) -> Value:
    x = cast(call[0], UINT8) if call[0].dtype == BOOL else call[0]
    return apply(ops.BitCast(dtype_of(call.get("to"))), x)


def _clip(call: Call) -> Value:
    x, bounds = call[0], [call.optional(1), call.optional(2)]
    if kind_of(x.dtype) == "f":
        # A bound that is left out is the largest finite number, and so still clips an infinity.
        most = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
        if all(bound is None or bound.is_constant for bound in bounds):
            low, high = call.number(1, "min", -most), call.number(2, "max", most)
            return activate("clamp", x, min=min(low, high), max=high)
        bounds = [bounds[0] or constant(-most, x.dtype), bounds[1] or constant(most, x.dtype)]
    for kind, bound in zip(("max", "min"), bounds, strict=True):
        x = x if bound is None else x.combined(kind, reshape(bound, ()))
    return x


def _power(call: Call) -> Value:
    base, exponent = call[0], call[1]
    if kind_of(base.dtype) != "f":
        return _integers.power(base, exponent)
    if base.dtype == exponent.dtype or base.dtype not in FLOATS:
        return base.combined("pow", exponent)
    rounded = cast(exponent, FLOAT32)
    result = cast(base, FLOAT32).combined("pow", rounded)
    if kind_of(exponent.dtype) != "f":
        # float32 rounds a large odd exponent to an even one, which loses a negative base's sign.
        is_odd = cast(exponent.combined("and", 1), BOOL)
        is_lost = is_odd.combined("and", compare("equal", rounded.combined("fmod", 2), 0))
        if not is_lost.is_constant or is_lost.data.any():
            flips = is_lost.combined("and", compare("less", base, 0))
            result = select(flips, _negative(result), result)
    return cast(result, base.dtype)


def _shrink(call: Call) -> Value | None:
    """Converts Shrink of integers, for which ONNX's definition would truncate bias and lambd."""
    x, bias, threshold = call[0], call.get("bias"), call.get("lambd")
    if kind_of(x.dtype) == "f":
        return None
    if not (0 <= threshold < 2**62 and abs(bias) < 2**62) or x.dtype == UINT64:
        raise ModelError(
            "on integers, uint64, a negative lambd and huge settings are not supported"
        )
    wide, has_fraction = cast(x, INT64), constant(bias % 1 > 0)
    below = forms.toward_zero(wide + math.floor(bias), has_fraction)
    above = forms.toward_zero(wide + math.floor(-bias), has_fraction)
    result = select(compare("greater", wide, int(threshold)), above, 0)
    return cast(select(compare("less", wide, -int(threshold)), below, result), x.dtype)


def _is_infinite(call: Call) -> Value:
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    tests = [compare("equal", call[0], x) for name, x in signs.items() if call.flag(name)]
    return combine_all("or", tests) if tests else filled(call[0].shape, constant(False))


def _dropout(call: Call) -> list[Value]:
    call.ignore(1, "ratio", "seed")
    if call.number(2) and call.number(1, "ratio", 0.5):
        raise ModelError("training mode is not supported")
    mask: Any = constant(1, BOOL if call.opset >= 10 else call[0].dtype)
    return [call[0], filled(call[0].shape, mask)]


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_activation, function) for name, function in _FUNCTIONS.items()},
    **{name: partial(_combination, kind) for name, kind in _KINDS.items()},
    **{name: partial(_comparison, relation) for name, relation in _RELATIONS.items()},
    "Abs": lambda call: _absolute(call[0]),
    "BitShift": lambda call: _combination(
        f"shift_{call.choice('direction', ('LEFT', 'RIGHT')).lower()}", call
    ),
    "BitCast": _bit_cast,
    "BitwiseNot": lambda call: apply(ops.Not(), call[0]),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Div": lambda call: _combination("div" if kind_of(call[0].dtype) == "f" else "trunc_div", call),
    "Dropout": _dropout,
    "Gelu": lambda call: activate(
        "gelu" if call.choice("approximate", ("none", "tanh")) == "none" else "gelu_tanh", call[0]
    ),
    "Identity": lambda call: call[0],
    "IsInf": _is_infinite,
    "IsNaN": lambda call: compare("not_equal", call[0], call[0]),
    "Mean": partial(in_float32, lambda call: _sum(call) / len(call.inputs)),
    "Mod": lambda call: _combination("fmod" if call.flag("fmod") else "mod", call),
    "Neg": lambda call: _negative(call[0]),
    "Not": lambda call: call[0].combined("xor", True),
    "Pow": _power,
    "Shrink": _shrink,
    "Sum": _sum,
    "Where": lambda call: select(*call.operands),
}
