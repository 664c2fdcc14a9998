"""Quantize, Dequantize and Cast."""

from collections.abc import Callable
from typing import Any

from .. import ops
from .._arrays import Array
from .._tensor_info import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    TensorInfo,
    is_per_channel,
    scales,
    zero_points,
)
from .formula import Expr, clamp, setting, trace
from .movement import move
from .plan import Plan, Tensor
from .quantization import code_limits, round_to_code, saturate, zero_if_nan
from .tasks import Map


def _parameters(info: TensorInfo) -> tuple[list[Array], Callable[[list[Expr]], list[Expr]]]:
    """The arrays that a formula needs as sources, and how it then finds (scale, zero point)."""
    if info.quantization is None:
        return [], lambda sources: []
    if is_per_channel(info):
        return [scales(info), zero_points(info)], lambda sources: [sources.pop(0), sources.pop(0)]
    return [], lambda sources: [setting(scales(info), FLOAT32), setting(zero_points(info), INT32)]


def lower_quantization(plan: Plan[Any], op: ops.Operator, src: Tensor, dst: Tensor) -> None:
    """Either side may be quantized, per tensor or per channel."""
    if src.info == dst.info:
        move(plan, src, dst)
        return
    (src_arrays, of_src), (dst_arrays, of_dst) = _parameters(src.info), _parameters(dst.info)

    def convert(x: Expr, *others: Expr) -> Expr:
        sources = list(others)
        if src.info.quantization:
            scale, zero_point = of_src(sources)
            wide = INT64 if x.dtype == INT32 else INT32
            x = (x.to(wide) - zero_point.to(wide)).to(FLOAT32) * scale
        if dst.info.quantization is None:
            return x.to(dst.dtype)
        scale, zero_point = of_dst(sources)
        low, high = ((limit - zero_point).to(FLOAT32) for limit in code_limits(dst.dtype))
        steps = clamp(zero_if_nan(x.to(FLOAT32) / scale), low, high)
        return round_to_code(steps, zero_point, dst.dtype)

    sources: tuple[Tensor | Array, ...] = (src, *src_arrays, *dst_arrays)
    plan.add(Map(trace(convert, *(source.dtype for source in sources)), sources, dst))


def lower_cast(plan: Plan[Any], op: ops.Cast, src: Tensor, dst: Tensor) -> None:
    def convert(x: Expr) -> Expr:
        x = x.to(FLOAT32) if x.dtype == FLOAT16 else x
        is_total = dst.dtype.kind in "fb" or x.dtype == BOOL
        return x.to(dst.dtype) if is_total else saturate(x, dst.dtype)

    if src.dtype == dst.dtype:
        move(plan, src, dst)
    else:
        plan.add(Map(trace(convert, src.dtype), (src,), dst))
