"""Products that quantize their input by its own range, in each run."""

from collections.abc import Callable
from typing import Any

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32, INT32, UINT8, TensorInfo, scales
from opslib._lowering.ir.formulas.quantization import stored_value, zero_if_nan
from opslib._lowering.ir.formulas.tracing import (
    Expr,
    at_least,
    at_most,
    clamp,
    literal,
    setting,
    trace,
    where,
)
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.products import Epilogue, Product
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._product_types import common_zero_point
from opslib.ops.products import REDUCED_RANGE
from ..dispatch import rule_for
from ..elementwise import map_into, mapped
from ..reductions import reduced
from .plain import as_matrices


def _quantized(plan: Plan[Any], src: Tensor, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The uint8 codes of a matrix, and each row's scale and zero point."""

    def scale_of(low: Expr, high: Expr) -> Expr:
        low, high = at_most(low.to(FLOAT32), 0), at_least(high.to(FLOAT32), 0)
        scale = high.apply("maximum", -low) / 127 if symmetric else (high - low) / 255
        return where(scale.eq(0), 1, scale)

    def zero_of(scale: Expr, low: Expr) -> Expr:
        if symmetric:
            return literal(128, INT32)
        return clamp(zero_if_nan(-low.to(FLOAT32) / scale), 0, 255).apply("round").to(INT32)

    def code_of(x: Expr, scale: Expr, zero: Expr) -> Expr:
        steps = at_most(zero_if_nan(x.to(FLOAT32) / scale), 255)
        return steps.apply("round_to_byte", zero, dtype=UINT8)

    low, high = (reduced(plan, kind, src, 1) for kind in ("min", "max"))
    scale = mapped(plan, scale_of, low, high)
    zero = mapped(plan, zero_of, scale, low)
    return mapped(plan, code_of, src, scale, zero), scale, zero


@rule_for(ops.DynamicFullyConnected)
def lower_dynamic(
    plan: Plan[Any],
    op: ops.DynamicFullyConnected,
    src: Tensor,
    weights: Tensor,
    dst: Tensor,
    bias: Tensor | None = None,
) -> None:
    filters, depth = weights.shape
    rows, weights_zero = src.info.size // depth, common_zero_point(weights.info)
    steps = scales(weights.info).reshape(-1 if scales(weights.info).size > 1 else ())
    ranges = src.viewed((rows, depth) if op.per == "row" else (1, rows * depth))
    codes, scale, zero = _quantized(plan, ranges, op.symmetric)

    with plan.packing():
        if op.reduce_range:
            weights = mapped(plan, lambda x: clamp(x, -REDUCED_RANGE, REDUCED_RANGE), weights)
        load = trace(lambda x, _: x.to(INT32) - setting(weights_zero, INT32), weights.dtype, INT32)
        weight_sums, plain = temporary(TensorInfo((filters,), INT32)), weights.viewed(weights.shape)
        plan.add(
            Reduction(plain, weight_sums, frozenset({1}), "sum", load, trace(lambda x: x, INT32))
        )

    def finish(total: Expr, scale: Expr, zero: Expr, sums: Expr, step: Expr, *bias: Expr) -> Expr:
        real = (total - zero * sums).to(FLOAT32) * (scale * step)
        return stored_value(sum((x.to(FLOAT32) for x in bias), real), dst.info, op.activation)

    def multiply(result: Tensor, function: Callable[..., Expr], *operands: Tensor | Array) -> None:
        task = Product(
            weights=weights.viewed((1, filters, depth)),
            bias=None,
            epilogue=Epilogue(trace(function, INT32, *(x.dtype for x in operands)), operands),
            batch=(),
            weights_zero_point=weights_zero,
            has_reduced_range=op.reduce_range,
            **as_matrices(codes, result, 1, rows, depth, filters),
        )
        plan.add(task)

    of_filters = weight_sums, steps, *([bias] if bias else [])
    if ranges.shape[0] == 1:
        multiply(dst, finish, scale.viewed(()), zero.viewed(()), *of_filters)
    else:
        # An epilogue has no operands that follow the rows.
        multiply(totals := temporary(TensorInfo((rows, filters), INT32)), lambda total: total)
        map_into(plan, finish, (totals, scale, zero, *of_filters), dst.viewed(totals.shape))
