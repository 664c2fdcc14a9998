"""Quantize, Dequantize and Cast."""

from typing import Any

from .. import ops
from .._tensor_info import (
    BOOL,
    BYTES,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    is_per_channel,
    scales,
    zero_points,
)
from .formula import Expr, clamp, trace
from .movement import move
from .plan import Plan, Tensor
from .quantization import (
    code_limits,
    real_value,
    round_to_code,
    saturate,
    stored_value,
    zero_if_nan,
)
from .tables import requantization
from .tasks import Map


def lower_quantization(plan: Plan[Any], op: ops.Operator, src: Tensor, dst: Tensor) -> None:
    if src.info == dst.info:
        move(plan, src, dst)
    elif is_per_channel(src.info) or is_per_channel(dst.info) or src.dtype == INT32:
        plan.add(_per_channel(src, dst))
    elif src.dtype in BYTES and dst.dtype in BYTES:
        plan.add(Map(requantization(src.info, dst.info), (src,), dst))
    else:
        formula = trace(lambda x: stored_value(real_value(x, src.info), dst.info), src.dtype)
        plan.add(Map(formula, (src,), dst))


def _per_channel(src: Tensor, dst: Tensor) -> Map:
    """The scales and zero points of both sides are sources, which broadcast."""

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


def lower_cast(plan: Plan[Any], op: ops.Cast, src: Tensor, dst: Tensor) -> None:
    def convert(x: Expr) -> Expr:
        x = x.to(FLOAT32) if x.dtype == FLOAT16 else x
        is_total = dst.dtype.kind in "fb" or x.dtype == BOOL
        return x.to(dst.dtype) if is_total else saturate(x, dst.dtype)

    if src.dtype == dst.dtype:
        move(plan, src, dst)
    else:
        plan.add(Map(trace(convert, src.dtype), (src,), dst))
