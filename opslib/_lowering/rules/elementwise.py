"""The rules for activations, arithmetic, comparisons and conversions."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.sizes import largest
from opslib._core.tensor_info import (
    BOOL,
    BYTES,
    FLOAT32,
    HALVES,
    INT32,
    INT64,
    TensorInfo,
    is_per_channel,
    kind_of,
    scales,
    zero_points,
)
from opslib.ops._checks import is_exact, stored_alike
from ..ir.formulas import integers
from ..ir.formulas.activations import activate, replayed
from ..ir.formulas.quantization import (
    code_limits,
    real_value,
    round_to_code,
    saturate,
    stored_value,
    stored_value_away,
    zero_if_nan,
)
from ..ir.formulas.tables import requantization, tabulate
from ..ir.formulas.tracing import RELATIONS, Expr, clamp, trace, where
from ..ir.plan import Plan
from ..ir.tasks.elementwise import Map
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for


@rule_for(ops.Activation)
def lower_activation(plan: Plan[Any], op: ops.Activation, src: Tensor, dst: Tensor) -> None:
    if op.function == "identity" and src.info == dst.info:
        plan.add(Copy.of_bytes(src, dst))
        return
    if is_exact(src.info):
        formula = trace(lambda x: integers.activate(x, op), src.dtype)
    elif src.dtype in BYTES and dst.dtype in BYTES:
        formula = tabulate(lambda x: activate(x, op), src.info, dst.info)
    else:
        store = stored_value_away if dst.info.quantization else stored_value
        formula = trace(lambda x: store(activate(real_value(x, src.info), op), dst.info), src.dtype)
    plan.add(Map(formula, (src,), dst))


@rule_for(ops.Formula)
def lower_formula(plan: Plan[Any], op: ops.Formula, /, *, dst: Tensor, **inputs: Tensor) -> None:
    sources = [inputs[slot] for slot in op._traced.inputs]

    def formula(*stored: Expr) -> Expr:
        reals = [real_value(x, source.info) for x, source in zip(stored, sources, strict=True)]
        return stored_value(replayed(op._traced, reals), dst.info)

    map_into(plan, formula, sources, dst)


def _squared_difference(a: Expr, b: Expr) -> Expr:
    difference = a - b
    return difference * difference


def _modulo(a: Expr, b: Expr) -> Expr:
    rest = a.apply("remainder", b)
    opposed = ~rest.eq(0) & ((rest < 0) ^ (b < 0))
    return where(opposed, rest + b, rest).apply("copy_sign", b)


BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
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


@rule_for(ops.Binary)
def lower_binary(plan: Plan[Any], op: ops.Binary, lhs: Tensor, rhs: Tensor, dst: Tensor) -> None:
    def formula(a: Expr, b: Expr) -> Expr:
        if is_exact(dst.info) and op.saturate:
            sign = "u" if op.kind == "mul" and a.dtype.kind == "u" else "i"
            wide = np.dtype(f"{sign}{max(2 * a.dtype.itemsize, 4)}")
            result = saturate(BINARY[op.kind](a.to(wide), b.to(wide)), a.dtype)
            return integers.activate(result, op.activation)
        if is_exact(dst.info):
            return integers.activate((BINARY | integers.BINARY)[op.kind](a, b), op.activation)
        result = BINARY[op.kind](real_value(a, lhs.info), real_value(b, rhs.info))
        return stored_value(result, dst.info, op.activation)

    plan.add(Map(trace(formula, lhs.dtype, rhs.dtype), (lhs, rhs), dst))


@rule_for(ops.Compare)
def lower_compare(plan: Plan[Any], op: ops.Compare, lhs: Tensor, rhs: Tensor, dst: Tensor) -> None:
    def formula(a: Expr, b: Expr) -> Expr:
        if kind_of(lhs.dtype) == "f" or not stored_alike(lhs.info, rhs.info):
            a, b = real_value(a, lhs.info), real_value(b, rhs.info)
        return RELATIONS[op.relation](a, b)

    plan.add(Map(trace(formula, lhs.dtype, rhs.dtype), (lhs, rhs), dst))


@rule_for(ops.Select)
def lower_select(
    plan: Plan[Any], op: ops.Select, condition: Tensor, lhs: Tensor, rhs: Tensor, dst: Tensor
) -> None:
    def requantized(is_lhs: Expr, a: Expr, b: Expr) -> Expr:
        real = where(is_lhs, real_value(a, lhs.info), real_value(b, rhs.info))
        return stored_value(real, dst.info)

    if stored_alike(lhs.info, rhs.info, dst.info):
        # Selecting only moves bits, so dtypes of one width share code, and no float64 is needed.
        bits = np.dtype(f"u{dst.dtype.itemsize}")
        lhs, rhs, dst = (tensor.viewed(tensor.shape, bits) for tensor in (lhs, rhs, dst))
        formula = trace(where, BOOL, bits, bits)
    else:
        formula = trace(requantized, BOOL, lhs.dtype, rhs.dtype)
    plan.add(Map(formula, (condition, lhs, rhs), dst))


@rule_for(ops.Dequantize, ops.Quantize)
def lower_quantization(plan: Plan[Any], op: ops.Operator, src: Tensor, dst: Tensor) -> None:
    if src.info == dst.info:
        plan.add(Copy.of_bytes(src, dst))
    elif is_per_channel(src.info) or is_per_channel(dst.info) or src.dtype == INT32:
        plan.add(_per_channel(src, dst))
    elif src.dtype in BYTES and dst.dtype in BYTES:
        plan.add(Map(requantization(src.info, dst.info), (src,), dst))
    else:
        formula = trace(lambda x: stored_value(real_value(x, src.info), dst.info), src.dtype)
        plan.add(Map(formula, (src,), dst))


def _per_channel(src: Tensor, dst: Tensor) -> Map:
    """A conversion whose scales and zero points are broadcast operands, not single settings."""

    def convert(x: Expr, scale: Expr, zero_point: Expr, dst_scale: Expr, dst_zero: Expr) -> Expr:
        if src.info.quantization:
            wide = INT64 if x.dtype == INT32 else INT32
            x = (x.to(wide) - zero_point.to(wide)).to(FLOAT32) * scale
        if dst.info.quantization is None:
            return x.to(dst.dtype)
        low, high = ((limit - dst_zero).to(FLOAT32) for limit in code_limits(dst.dtype))
        steps = clamp(zero_if_nan(x.to(FLOAT32) / dst_scale), low, high)
        return round_to_code(steps, dst_zero, dst.dtype)

    arrays = [values(side.info) for side in (src, dst) for values in (scales, zero_points)]
    return Map(trace(convert, src.dtype, *(a.dtype for a in arrays)), (src, *arrays), dst)


@rule_for(ops.Cast)
def lower_cast(plan: Plan[Any], op: ops.Cast, src: Tensor, dst: Tensor) -> None:
    def convert(x: Expr) -> Expr:
        x = x.to(FLOAT32) if x.dtype in HALVES else x
        is_total = kind_of(dst.dtype) in "fb" or x.dtype == BOOL
        return x.to(dst.dtype) if is_total else saturate(x, dst.dtype)

    if src.dtype == dst.dtype:
        plan.add(Copy.of_bytes(src, dst))
    else:
        plan.add(Map(trace(convert, src.dtype), (src,), dst))


@rule_for(ops.BitCast)
def lower_bit_cast(plan: Plan[Any], op: ops.BitCast, src: Tensor, dst: Tensor) -> None:
    plan.add(Copy.of_bytes(src.viewed(src.shape, dst.dtype), dst))


@rule_for(ops.Not)
def lower_not(plan: Plan[Any], op: ops.Not, src: Tensor, dst: Tensor) -> None:
    map_into(
        plan, lambda x: x ^ (True if x.dtype == BOOL else (~x.dtype.type(0)).item()), [src], dst
    )


def map_into(
    plan: Plan[Any], function: Callable[..., Expr], sources: Sequence[Tensor | Array], dst: Tensor
) -> None:
    if largest(dst.info.size):
        plan.add(Map(trace(function, *(x.dtype for x in sources)), tuple(sources), dst))


def mapped(plan: Plan[Any], function: Callable[..., Expr], *sources: Tensor | Array) -> Tensor:
    """A temporary with the shape of the first source, to which the others broadcast."""
    formula = trace(function, *(x.dtype for x in sources))
    dst = temporary(TensorInfo(sources[0].shape, formula.dtype))
    if largest(dst.info.size):
        plan.add(Map(formula, sources, dst))
    return dst


def tabulated(plan: Plan[Any], table: Array) -> Tensor:
    """A temporary with a constant's elements."""
    return mapped(plan, lambda x: x, np.ascontiguousarray(table))


def as_float32(plan: Plan[Any], src: Tensor) -> Tensor:
    """The real values, copied only if they must be."""
    return src if src.dtype == FLOAT32 else mapped(plan, lambda x: real_value(x, src.info), src)


@contextmanager
def written_as_float32(plan: Plan[Any], dst: Tensor) -> Iterator[Tensor]:
    """A tensor to write, whose real values end up in ``dst``."""
    yield (reals := dst if dst.dtype == FLOAT32 else temporary(TensorInfo(dst.shape, FLOAT32)))
    if reals is not dst:
        map_into(plan, lambda x: stored_value(x, dst.info), [reals], dst)
