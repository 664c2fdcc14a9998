"""Arithmetic, comparisons, activations and casts, with PyTorch's promotion of types."""

import math
from functools import partial

import torch

from opslib import ops
from opslib._core.sizes import Size
from opslib._core.tensor_info import BOOL, FLOAT32, FLOATS, HALVES, DType, kind_of
from opslib._errors import ModelError
from ..._ir import forms
from ..._ir.forms import activate, cast, widened
from ..._ir.values import Value, apply
from ..._source import supported
from ..arguments import Arguments, Converter
from ..memory import DTYPES, TORCH_DTYPES
from .casting import Operand, as_type, computing_type


def _operands(args: Arguments, *given: Operand) -> list[Value]:
    """Each is rounded to the result's type, and then has the type that is computed in."""
    dtype = args.result.dtype
    return [widened(as_type(x, dtype)) for x in given]


def _binary(kind: str, args: Arguments) -> Value:
    dtype, (lhs, rhs) = args.result.dtype, _operands(args, args.self, args.other)
    if kind in ("mul", "div") and rhs.info.size == 1:
        # PyTorch keeps a single factor in float32, where it rounds a term to 16 bits.
        rhs = as_type(args.other, computing_type(dtype))
    if dtype == BOOL:
        kind = {"add": "or", "mul": "and"}.get(kind, kind)
    return cast(lhs.combined(kind, rhs), dtype)


def _scaled_binary(kind: str, args: Arguments) -> Value:
    """Converts ``self ± alpha * other``, which PyTorch rounds once, as a fused multiply-add."""
    if (alpha := args.alpha) == 1:
        return _binary(kind, args)
    # Only a product with a power of two is exact. Where it overflows, the sum may still fit.
    supported("alpha", abs(alpha), [2**n for n in range(24)] * (args.result.dtype == FLOAT32))
    lhs, rhs = _operands(args, args.self, args.other)
    overflows = forms.compare("equal", activate("abs", product := rhs * alpha), math.inf)
    rescaled = (lhs / alpha).combined(kind, rhs) * alpha
    return forms.select(overflows, rescaled, lhs.combined(kind, product))


def _subtracted_from(args: Arguments) -> Value:
    rhs, lhs = _operands(args, args.self, args.other)
    return cast(lhs - rhs, args.result.dtype)


def _power(args: Arguments) -> Value:
    supported("the dtype", args.result.dtype, FLOATS)
    (x,), exponent = _operands(args, args.self), args.exponent
    named = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal", 2: "square"}
    if exponent in named:
        result = activate(named[exponent], x)
    else:
        result = x * x * x if exponent == 3 else x.combined("pow", *_operands(args, exponent))
    return cast(result, args.result.dtype)


def _common_type(*operands: Operand) -> DType:
    def example(x: Operand) -> object:
        if isinstance(x, Value):
            return torch.empty([1] * x.ndim, dtype=TORCH_DTYPES[x.dtype], device="meta")
        return 1 if isinstance(x, Size) else x

    return DTYPES[torch.result_type(*map(example, operands))]


def _compare(relation: str, args: Arguments) -> Value:
    dtype = _common_type(args.self, args.other)
    return forms.compare(relation, as_type(args.self, dtype), as_type(args.other, dtype))


def _logical(kind: str, args: Arguments) -> Value:
    return cast(args.self, BOOL).combined(kind, cast(args.other, BOOL))


def _where(condition: Value, then: Operand, otherwise: Operand, dtype: DType) -> Value:
    return forms.select(condition, as_type(then, dtype), as_type(otherwise, dtype))


def _triangle(relation: str, args: Arguments) -> Value:
    rows, columns = map(forms.counting, args.self.shape[-2:])
    limits = forms.unsqueeze(rows, [1]) + as_type(args.diagonal, rows.dtype)
    return _where(forms.compare(relation, columns, limits), args.self, 0, args.result.dtype)


def _to(args: Arguments) -> Value:
    args.ignore("dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format")
    x, dtype = args.self, args.result.dtype
    if kind_of(x.dtype) == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        raise ModelError(f"PyTorch wraps a float into {dtype}")
    return as_type(x, dtype)


def _activation(function: str, args: Arguments, **settings: float) -> Value:
    x = as_type(args.self, args.result.dtype)
    if x.dtype not in FLOATS and function in ("abs", "neg"):
        # These wrap in PyTorch, where the activations saturate.
        opposite = as_type(0, x.dtype) - x
        return (
            opposite
            if function == "neg"
            else forms.select(forms.compare("less", x, 0), opposite, x)
        )
    return activate(function, x, **settings)


def _clamp(args: Arguments, low: float | None, high: float | None) -> Value:
    if args.result.dtype in HALVES:
        low, high = (x and float(as_type(x, args.result.dtype).data) for x in (low, high))
    return _activation("clamp", args, min=low, max=high)  # type: ignore[arg-type]


def _gelu(args: Arguments) -> Value:
    supported("approximate", args.approximate, ["none", "tanh"])
    return activate("gelu_tanh" if args.approximate == "tanh" else "gelu", args.self)


def _hard_sigmoid(args: Arguments) -> Value:
    # Near -3 the sum is exact, whereas x / 6 + 1 / 2 would cancel.
    result = activate("hard_sigmoid", widened(args.self) + 3, alpha=1 / 6, beta=0)
    return cast(result, args.result.dtype)


_PLAIN_ACTIVATIONS = {
    **{name: name for name in ("relu", "tanh", "abs", "neg", "exp", "log", "sqrt", "rsqrt", "erf")},
    **{name: name for name in ("sin", "cos", "reciprocal", "floor", "ceil", "log1p", "expm1")},
    "sigmoid": "logistic",
    "silu": "swish",
    "hardswish": "hard_swish",
}
_RELATIONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "gt": "greater"}
_RELATIONS |= {"le": "less_equal", "ge": "greater_equal"}
_BITWISE = "and", "or", "xor"
# These take a tensor or a number as their second operand.
_PAIRWISE: dict[str, Converter] = {
    **{name: partial(_compare, relation) for name, relation in _RELATIONS.items()},
    **{f"bitwise_{kind}": partial(_binary, kind) for kind in _BITWISE},
    **{kind: partial(_scaled_binary, kind) for kind in ("add", "sub")},
    **{kind: partial(_binary, kind) for kind in ("mul", "div")},
    "masked_fill": lambda args: _where(args.mask, args.value, args.self, args.result.dtype),
    "rsub": _subtracted_from,
}

CONVERTERS: dict[str, Converter] = {
    **{name: partial(_activation, function) for name, function in _PLAIN_ACTIVATIONS.items()},
    **{f"{name}.{kind}": x for name, x in _PAIRWISE.items() for kind in ("Tensor", "Scalar")},
    **{f"logical_{kind}": partial(_logical, kind) for kind in _BITWISE},
    "_to_copy": _to,
    "bitwise_not": lambda args: apply(ops.Not(), args.self),
    "clamp": lambda args: _clamp(args, args.min, args.max),
    "clamp_max": lambda args: _clamp(args, None, args.max),
    "clamp_min": lambda args: _clamp(args, args.min, None),
    "elu": lambda args: _activation("elu", args, alpha=args.alpha),
    "gelu": _gelu,
    "hardsigmoid": _hard_sigmoid,
    "hardtanh": lambda args: _clamp(args, args.min_val, args.max_val),
    "leaky_relu": lambda args: _activation("leaky_relu", args, alpha=args.negative_slope),
    "logical_not": lambda args: apply(ops.Not(), cast(args.self, BOOL)),
    "maximum": partial(_binary, "max"),
    "minimum": partial(_binary, "min"),
    "pow.Tensor_Scalar": _power,
    "tril": partial(_triangle, "less_equal"),
    "triu": partial(_triangle, "greater_equal"),
    "where.self": lambda args: _where(args.condition, args.self, args.other, args.result.dtype),
}
