"""ONNX's element-wise operators."""

import math
from functools import partial
from typing import Any

import numpy as np

from ..._errors import ModelError
from ..._tensor_info import BOOL, FLOAT32
from .._forms import activate, cast, combine_all, compare, filled, select, wrapping_cast
from .._values import Value, constant
from ._call import Call, Converter, dtype_of

_FUNCTIONS = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Cos": "cos",
    "Elu": "elu",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "HardSigmoid": "hard_sigmoid",
    "HardSwish": "hard_swish",
    "LeakyRelu": "leaky_relu",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "neg",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "logistic",
    "Sign": "sign",
    "Sin": "sin",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Swish": "swish",
    "Tanh": "tanh",
}

_KINDS = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Max": "max",
    "Min": "min",
    "Mul": "mul",
    "Or": "or",
    "PRelu": "prelu",
    "Sub": "sub",
    "Sum": "add",
    "Xor": "xor",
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


def _clip(call: Call) -> Value:
    x, bounds = call[0], [call.optional(1), call.optional(2)]
    if x.dtype.kind == "f" and all(bound is None or bound.is_constant for bound in bounds):
        low, high = call.number(1, "min", -math.inf), call.number(2, "max", math.inf)
        return activate("clamp", x, min=min(low, high), max=high)
    for kind, bound in zip(("max", "min"), bounds, strict=True):
        x = x if bound is None else x.combined(kind, bound)
    return x


def _power(call: Call) -> Value:
    base, exponent = call[0], call[1]
    if base.dtype == exponent.dtype or "f" not in (base.dtype.kind, exponent.dtype.kind):
        return base.combined("pow", cast(exponent, base.dtype))
    return cast(cast(base, FLOAT32).combined("pow", cast(exponent, FLOAT32)), base.dtype)


def _is_infinite(call: Call) -> Value:
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    tests = [compare("equal", call[0], x) for name, x in signs.items() if call.get(name, 1)]
    return combine_all("or", tests) if tests else filled(call[0].shape, constant(False))


def _dropout(call: Call) -> list[Value]:
    if call.number(2) and call.number(1, "ratio", 0.5):
        raise ModelError("training mode is not supported")
    mask: Any = constant(1, BOOL if call.opset >= 10 else call[0].dtype)
    return [call[0], filled(call[0].shape, mask)]


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_activation, function) for name, function in _FUNCTIONS.items()},
    **{name: partial(_combination, kind) for name, kind in _KINDS.items()},
    **{name: partial(_comparison, relation) for name, relation in _RELATIONS.items()},
    "BitShift": lambda call: _combination(f"shift_{call.get('direction').lower()}", call),
    "BitwiseNot": lambda call: call[0].combined("xor", ~np.zeros((), call[0].dtype)),
    "Cast": lambda call: wrapping_cast(call[0], dtype_of(call.get("to"))),
    "CastLike": lambda call: wrapping_cast(call[0], call[1].dtype),
    "Clip": _clip,
    "Div": lambda call: _combination("div" if call[0].dtype.kind == "f" else "trunc_div", call),
    "Dropout": _dropout,
    "Gelu": lambda call: activate(
        {"tanh": "gelu_tanh"}.get(call.get("approximate"), "gelu"), call[0]
    ),
    "Identity": lambda call: call[0],
    "IsInf": _is_infinite,
    "IsNaN": lambda call: compare("not_equal", call[0], call[0]),
    "Mean": lambda call: _combination("add", call) / len(call.inputs),
    "Mod": lambda call: _combination("fmod" if call.get("fmod") else "mod", call),
    "Not": lambda call: call[0].combined("xor", True),
    "Pow": _power,
    "Where": lambda call: select(*call.operands),
}
