"""The rules for reductions and running sums."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    UINT8,
    DType,
    OutputInfo,
    TensorInfo,
    scales,
)
from ..ir.formulas.folds import (
    Fold,
    accumulation,
    identity,
    rank_of,
    reduction_formulas,
    store_selected,
)
from ..ir.formulas.quantization import code_of, saturate, zero_if_nan
from ..ir.formulas.tracing import Expr, Formula, literal, setting, trace
from ..ir.plan import Plan
from ..ir.strides import as_lines
from ..ir.tasks.elementwise import Map
from ..ir.tasks.reductions import ArgCompare, Reduction, Scan
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for


@rule_for(ops.Reduce)
def lower_reduce(plan: Plan[Any], op: ops.Reduce, src: Tensor, dst: Tensor) -> None:
    axes = op._folded_axes(src.info)
    terms = math.prod(src.shape[axis] for axis in axes)
    if op.kind in ("argmax", "argmin"):
        kind: str = op.kind
        if src.dtype == INT64:
            src, kind = _mark_extremes(plan, op, src), "argmax"
        plan.add(
            Reduction(src, dst, axes, *_arg_formulas(kind, src.info), _arg_compare(kind, src.dtype))
        )
        return

    kind = {"any": "max", "all": "min", "mean": "sum"}.get(op.kind, op.kind)
    fold, load, finish = reduction_formulas(
        accumulation(kind, src.info, terms),
        src.info,
        terms,
        lambda total: _store(op.kind, total, terms, src.info, dst.info),
    )
    if terms == 0:
        nothing = np.array(op.kind in ("prod", "all"), load.dtype)
        plan.add(Map(finish, (nothing,), dst))
    else:
        plan.add(Reduction(src, dst, axes, fold, load, finish))


def reduced(plan: Plan[Any], kind: Any, src: Tensor, axes: Any) -> Tensor:
    """A temporary in which those axes have one element."""
    op = ops.Reduce(kind, axes=axes, keepdims=True)
    lower_reduce(plan, op, src, dst := temporary(op._infer(src.info, OutputInfo())["dst"]))
    return dst


def _mark_extremes(plan: Plan[Any], op: ops.Reduce, src: Tensor) -> Tensor:
    """Marks the extreme elements, since an int64 value and its position do not fit in one key."""
    best = reduced(plan, op.kind.removeprefix("arg"), src, op.axes)
    marks = temporary(TensorInfo(src.shape, BOOL))
    plan.add(Map(trace(Expr.eq, INT64, INT64), (src, best), marks))
    return marks


def _arg_formulas(kind: str, src: TensorInfo) -> tuple[Fold, Formula, Formula]:
    """An argmax as the maximum of int64 keys: the rank above, and the inverted position below."""

    def rank(x: Expr) -> Expr:
        if kind == "argmax":
            return rank_of(x)
        return rank_of(-x.to(FLOAT32)) if src.dtype in FLOATS else rank_of(x) ^ -1

    def key(x: Expr, position: Expr) -> Expr:
        return rank(x).to(INT64) << 32 | (literal(2**31 - 1, INT32) - position).to(INT64)

    def position_in(best: Expr) -> Expr:
        return literal(2**31 - 1, INT32) - best.to(INT32)

    return "max", trace(key, src.dtype, INT32), trace(position_in, INT64)


def _arg_compare(kind: str, dtype: DType) -> ArgCompare:
    def beats(later: Expr, earlier: Expr) -> Expr:
        if dtype not in FLOATS:
            return later > earlier if kind == "argmax" else later < earlier
        new, old = later.to(FLOAT32), earlier.to(FLOAT32)
        lesser, greater = (new, old) if kind == "argmax" else (old, new)
        return ~((lesser < greater) | lesser.eq(greater)) & old.eq(old)

    worst = identity(kind.removeprefix("arg"), UINT8 if dtype == BOOL else dtype)
    return ArgCompare(trace(beats, dtype, dtype), worst)


def _store(kind: str, total: Expr, terms: int, src: TensorInfo, dst: TensorInfo) -> Expr:
    if kind in ("max", "min") or dst.dtype in (BOOL, INT64):
        return store_selected(total, src, dst)
    if kind == "sum" and dst.dtype == INT32:
        return saturate(total, INT32)
    result = total.to(FLOAT64)
    if dst.quantization:
        # Sums are of codes, in units of the input's scale. A product is of real values.
        power = {"prod": 0, "sum_squares": 2}.get(kind, 1)
        result = result * setting(float(scales(src)) ** power / float(scales(dst)), FLOAT64)
    if kind == "mean":
        # Multiplying by a reciprocal would round some ties the wrong way.
        result = result / setting(terms, FLOAT64)
    if dst.quantization:
        return code_of(zero_if_nan(result), dst)
    return result.to(dst.dtype) if dst.dtype in FLOATS else saturate(result.apply("round"), INT32)


@rule_for(ops.CumSum)
def lower_cumsum(plan: Plan[Any], op: ops.CumSum, src: Tensor, dst: Tensor) -> None:
    lines = as_lines(src.shape, op.axis)
    total = FLOAT64 if src.dtype in FLOATS else src.dtype
    plan.add(Scan(src.viewed(lines), dst.viewed(lines), total, op.exclusive, op.reverse))
