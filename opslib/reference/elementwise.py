"""The references of activations, arithmetic, comparisons and conversions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo, kind_of
from opslib.ops._checks import is_exact
from opslib.ops._tracing import ARITHMETIC, RELATIONS, Traced
from opslib.ops.elementwise import Fused, clamp_range, fused_form, settings_of
from ._values import Value, reference_for, saturate, store

_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


_FUNCTIONS: dict[object, Callable[..., Array]] = {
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
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": np.reciprocal,
    "neg": np.negative,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh")},
    **{f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "hard_sigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
}


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*ARITHMETIC, *RELATIONS, "where")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "power": np.float_power,
}


def activate(x: Array, fused: Fused) -> Array:
    op = fused_form(fused) or ops.Activation()
    if isinstance(op.function, Traced):
        return op.function.evaluate([x], _OPERATIONS, activate, lambda n: np.full(x.shape, n))
    return _FUNCTIONS[op.function](x, **settings_of(op))


def store_activated(real: Array, info: TensorInfo, fused: Fused) -> Array:
    """A fused clamp narrows the range of codes. Any other activation acts on the real value."""
    if info.quantization is None or clamp_range(fused) is None:
        return store(activate(real, fused), info)
    return narrow(store(real, info), info, fused)


def narrow(codes: Array, info: TensorInfo, clamping: Fused) -> Array:
    low, high = store(np.array(clamp_range(clamping)), info, ties_away=True)
    return np.asarray(np.clip(codes, low, high))


def _activate_integers(x: Array, fused: Fused) -> Array:
    """Activates integers as Python ints, which neither round nor overflow, and then saturates."""
    if fused_form(fused) is None:
        return x
    exact = x.ravel().astype(object)
    if (bounds := clamp_range(fused)) is None:
        result = activate(exact, fused)
    else:
        low, high = (bound if math.isinf(bound) else round(bound) for bound in bounds)
        result = np.clip(exact, low, high)
    return saturate(result, x.dtype).reshape(x.shape)


@reference_for(ops.Activation)
def activation(op: ops.Activation, src: Value, dst: TensorInfo) -> Array:
    if is_exact(dst):
        return _activate_integers(src.stored, op)
    return store(activate(src.real, op), dst, ties_away=True)


@reference_for(ops.Formula)
def formula(op: ops.Formula, /, *, dst: TensorInfo, **inputs: Value) -> Array:
    reals = [np.broadcast_to(inputs[slot].real, dst.shape) for slot in op._traced.inputs]
    return store(
        op._traced.evaluate(reals, _OPERATIONS, activate, lambda n: np.full(dst.shape, n)), dst
    )


def _integer_power(base: Array, exponent: Array) -> Array:
    # Only the reciprocals of 1 and -1 do not truncate to zero.
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "squared_difference": lambda a, b: np.square(a - b),
    # np.power takes a square root for a lone exponent of 0.5, which is wrong for -0 and -inf.
    "pow": np.float_power,
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
    "mod": np.mod,
    "fmod": np.fmod,
}

# NumPy's integers wrap, give 0 when divided by zero, and shift by any count.
_INTEGER_BINARY: dict[str, Callable[[Array, Array], Array]] = _BINARY | {
    "div": np.floor_divide,
    "trunc_div": lambda a, b: np.floor_divide(a - np.fmod(a, b), b),
    "pow": _integer_power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


@reference_for(ops.Binary)
def binary(op: ops.Binary, lhs: Value, rhs: Value, dst: TensorInfo) -> Array:
    if is_exact(dst):
        a, b = (x.stored.astype(object) if op.saturate else x.stored for x in (lhs, rhs))
        result = _INTEGER_BINARY[op.kind](a, b)
        result = saturate(np.asarray(result, object), dst.dtype) if op.saturate else result
        return _activate_integers(np.asarray(result), op.activation)
    # The activation sees a float32, which a power may well have overflowed.
    result = np.asarray(_BINARY[op.kind](lhs.real, rhs.real), np.float32)
    return store_activated(result.astype(np.float64), dst, op.activation)


@reference_for(ops.Compare)
def compare(op: ops.Compare, lhs: Value, rhs: Value, dst: TensorInfo) -> Array:
    a, b = (x.real if x.info.quantization else x.stored for x in (lhs, rhs))
    return np.asarray(getattr(np, op.relation)(a, b))


@reference_for(ops.Select)
def select(op: ops.Select, condition: Value, lhs: Value, rhs: Value, dst: TensorInfo) -> Array:
    if dst.quantization is None:
        return np.where(condition.stored, lhs.stored, rhs.stored)
    return store(np.where(condition.stored, lhs.real, rhs.real), dst)


@reference_for(ops.Dequantize, ops.Quantize)
def requantize(op: ops.Operator, src: Value, dst: TensorInfo) -> Array:
    return src.stored if src.info == dst else store(src.real, dst)


@reference_for(ops.Cast)
def cast(op: ops.Cast, src: Value, dst: TensorInfo) -> Array:
    if kind_of(dst.dtype) in "fb":
        return src.stored.astype(dst.dtype)
    codes = np.iinfo(dst.dtype)
    # Python's numbers compare exactly, where float64 cannot hold the 64-bit limits.
    values = [
        0 if math.isnan(x) else int(min(max(x, codes.min), codes.max))
        for x in src.stored.ravel().tolist()
    ]
    return np.array(values, dst.dtype).reshape(dst.shape)


@reference_for(ops.BitCast)
def bit_cast(op: ops.BitCast, src: Value, dst: TensorInfo) -> Array:
    return src.stored.view(dst.dtype)


@reference_for(ops.Not)
def invert(op: ops.Not, src: Value, dst: TensorInfo) -> Array:
    return np.asarray(~src.stored)
