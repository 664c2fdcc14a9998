"""Activations and binary arithmetic."""

import math
from collections.abc import Callable

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import INT32, TensorInfo
from ..ops.activation import Fused, clamp_range, fused_form, settings_of
from .values import Value, saturate, store

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "identity": lambda x: x,
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "relu": lambda x: np.maximum(x, 0),
    "relu1": lambda x: np.clip(x, -1, 1),
    "relu6": lambda x: np.clip(x, 0, 6),
    "clamp": lambda x, min, max: np.clip(x, min, max),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, alpha * x),
    "softplus": lambda x: np.logaddexp(0, x),
    "elu": lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x)),
    "logistic": _logistic,
    "tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "swish": lambda x, alpha: x * _logistic(alpha * x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
}


def activate(x: Array, fused: Fused) -> Array:
    op = fused_form(fused) or ops.Activation()
    return _FUNCTIONS[op.function](x, **settings_of(op))


def store_activated(real: Array, info: TensorInfo, fused: Fused) -> Array:
    """A fused clamp narrows the range of codes. Any other activation acts on the real value."""
    if info.quantization is None or clamp_range(fused) is None:
        return store(activate(real, fused), info)
    return narrow(store(real, info), info, fused)


def narrow(codes: Array, info: TensorInfo, clamping: Fused) -> Array:
    low, high = store(np.array(clamp_range(clamping)), info, ties_away=True)
    return np.asarray(np.clip(codes, low, high))


def activation(op: ops.Activation, src: Value, dst: TensorInfo) -> Array:
    if dst.dtype == INT32:
        return saturate(np.rint(activate(src.real, op)), INT32)
    return store(activate(src.real, op), dst, ties_away=True)


_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "squared_difference": lambda a, b: np.square(a - b),
}


def binary(op: ops.Binary, lhs: Value, rhs: Value, dst: TensorInfo) -> Array:
    if dst.dtype != INT32:
        return store_activated(_BINARY[op.kind](lhs.real, rhs.real), dst, op.activation)
    if op.kind == "div":
        result = saturate(np.floor_divide(lhs.centered, rhs.centered), INT32)
    else:
        result = np.asarray(_BINARY[op.kind](lhs.centered, rhs.centered)).astype(INT32)
    return saturate(np.rint(activate(result.astype(np.float64), op.activation)), INT32)
