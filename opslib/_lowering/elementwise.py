"""Operators that are one formula of their elements."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from .._tensor_info import BOOL, BYTES
from ..ops.compare import Compare, Select
from . import integers
from .activations import activate
from .formula import RELATIONS, Expr, trace, where
from .movement import move
from .plan import Plan, Tensor
from .quantization import real_value, stored_value, stored_value_away
from .tables import tabulate
from .tasks import Map


def _is_exact(tensor: Tensor) -> bool:
    return tensor.dtype.kind != "f" and tensor.info.quantization is None


def lower_activation(plan: Plan[Any], op: ops.Activation, src: Tensor, dst: Tensor) -> None:
    if op.function == "identity" and src.info == dst.info:
        move(plan, src, dst)
        return
    if _is_exact(src):
        formula = trace(lambda x: integers.activate(x, op), src.dtype)
    elif src.dtype in BYTES and dst.dtype in BYTES:
        formula = tabulate(lambda x: activate(x, op), src.info, dst.info)
    else:
        store = stored_value_away if dst.info.quantization else stored_value
        formula = trace(lambda x: store(activate(real_value(x, src.info), op), dst.info), src.dtype)
    plan.add(Map(formula, (src,), dst))


def _squared_difference(a: Expr, b: Expr) -> Expr:
    difference = a - b
    return difference * difference


def _modulo(a: Expr, b: Expr) -> Expr:
    rest = a.apply("remainder", b)
    opposed = ~rest.eq(0) & ((rest < 0) ^ (b < 0))
    return where(opposed, rest + b, rest).apply("copy_sign", b)


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": lambda a, b: a.apply("minimum", b),
    "max": lambda a, b: a.apply("maximum", b),
    "squared_difference": _squared_difference,
    "pow": lambda a, b: a.apply("power", b),
    "prelu": lambda a, b: where(a > 0, a, a * b),
    "mod": _modulo,
    "fmod": lambda a, b: a.apply("remainder", b),
}


def lower_binary(plan: Plan[Any], op: ops.Binary, lhs: Tensor, rhs: Tensor, dst: Tensor) -> None:
    def formula(a: Expr, b: Expr) -> Expr:
        if _is_exact(dst):
            return integers.activate((_BINARY | integers.BINARY)[op.kind](a, b), op.activation)
        result = _BINARY[op.kind](real_value(a, lhs.info), real_value(b, rhs.info))
        return stored_value(result, dst.info, op.activation)

    plan.add(Map(trace(formula, lhs.dtype, rhs.dtype), (lhs, rhs), dst))


def _stored_alike(*tensors: Tensor) -> bool:
    return len({(tensor.dtype, tensor.info.quantization) for tensor in tensors}) == 1


def lower_compare(plan: Plan[Any], op: Compare, lhs: Tensor, rhs: Tensor, dst: Tensor) -> None:
    def formula(a: Expr, b: Expr) -> Expr:
        if lhs.dtype.kind == "f" or not _stored_alike(lhs, rhs):
            a, b = real_value(a, lhs.info), real_value(b, rhs.info)
        return RELATIONS[op.relation](a, b)

    plan.add(Map(trace(formula, lhs.dtype, rhs.dtype), (lhs, rhs), dst))


def lower_select(
    plan: Plan[Any], op: Select, condition: Tensor, lhs: Tensor, rhs: Tensor, dst: Tensor
) -> None:
    def requantized(is_lhs: Expr, a: Expr, b: Expr) -> Expr:
        real = where(is_lhs, real_value(a, lhs.info), real_value(b, rhs.info))
        return stored_value(real, dst.info)

    if _stored_alike(lhs, rhs, dst):
        # Only bits move, so types of one width share code, and float64 needs no such device.
        bits = np.dtype(f"u{dst.dtype.itemsize}")
        lhs, rhs, dst = (tensor.viewed(tensor.shape, bits) for tensor in (lhs, rhs, dst))
        formula = trace(where, BOOL, bits, bits)
    else:
        formula = trace(requantized, BOOL, lhs.dtype, rhs.dtype)
    plan.add(Map(formula, (condition, lhs, rhs), dst))
