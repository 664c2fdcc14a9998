"""Operators that are one formula of their elements."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from .._tensor_info import BYTES, INT32, INT64
from ..ops.activation import Fused, clamp_range
from .activations import activate
from .formula import Expr, clamp, setting, trace
from .movement import move
from .plan import Plan, Tensor
from .quantization import real_value, saturate, stored_value, stored_value_away
from .tables import tabulate
from .tasks import Map


def lower_activation(plan: Plan[Any], op: ops.Activation, src: Tensor, dst: Tensor) -> None:
    if op.function == "identity" and src.info == dst.info:
        move(plan, src, dst)
        return
    if src.dtype == INT32:
        formula = trace(lambda x: _activate_integer(x, op), INT32)
    elif src.dtype in BYTES and dst.dtype in BYTES:
        formula = tabulate(lambda x: activate(x, op), src.info, dst.info)
    else:
        store = stored_value_away if dst.info.quantization else stored_value
        formula = trace(lambda x: store(activate(real_value(x, src.info), op), dst.info), src.dtype)
    plan.add(Map(formula, (src,), dst))


def _squared_difference(a: Expr, b: Expr) -> Expr:
    difference = a - b
    return difference * difference


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a.apply("floor_divide", b) if a.dtype == INT32 else a / b,
    "min": lambda a, b: a.apply("minimum", b),
    "max": lambda a, b: a.apply("maximum", b),
    "squared_difference": _squared_difference,
}


def lower_binary(plan: Plan[Any], op: ops.Binary, lhs: Tensor, rhs: Tensor, dst: Tensor) -> None:
    combine = _BINARY[op.kind]

    def formula(a: Expr, b: Expr) -> Expr:
        if dst.dtype == INT32:
            return _activate_integer(combine(a, b), op.activation)
        result = combine(real_value(a, lhs.info), real_value(b, rhs.info))
        return stored_value(result, dst.info, op.activation)

    plan.add(Map(trace(formula, lhs.dtype, rhs.dtype), (lhs, rhs), dst))


def _activate_integer(x: Expr, fused: Fused) -> Expr:
    if (bounds := clamp_range(fused)) is None:
        return saturate(activate(x.to(INT64), fused), x.dtype)
    if bounds == (-math.inf, math.inf):
        return x
    codes = np.iinfo(x.dtype)
    return clamp(x, *(setting(b, x.dtype) for b in np.clip(np.rint(bounds), codes.min, codes.max)))
