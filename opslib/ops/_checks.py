"""Rules about dtypes, quantization and axes that several operators share."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from opslib._core.arguments import choice, number
from opslib._core.operator import Operator
from opslib._core.tensor_info import (
    BOOL,
    FLOATS,
    QUANTIZED,
    DType,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    is_per_channel,
    is_per_tensor,
    kind_of,
)

Layout = Literal["nhwc", "nchw"]
Rounding = Literal["float", "double", "single"]

layout_name = choice(get_args(Layout))
rounding_name = choice(get_args(Rounding))


def names(dtypes: Sequence[DType]) -> str:
    *others, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def is_exact(info: TensorInfo) -> bool:
    """Whether the elements are bools, or integers without a quantization."""
    return kind_of(info.dtype) != "f" and info.quantization is None


def stored_alike(*infos: TensorInfo) -> bool:
    return len({(info.dtype, info.quantization) for info in infos}) == 1


def require_type(
    op: Operator,
    slot: str,
    info: TensorInfo,
    *,
    plain: Sequence[DType] = FLOATS,
    quantized: Sequence[DType] = QUANTIZED,
) -> None:
    """Requires a ``plain`` dtype, or a ``quantized`` one with a single scale."""
    if info.dtype in (quantized if info.quantization else plain) and not is_per_channel(info):
        return
    kinds = [names(plain)] if plain else []
    if quantized:
        kinds.append(f"{names(quantized)} with a per-tensor quantization")
    raise op._error(slot, expected=", or ".join(kinds), got=info)


def require_movable(op: Operator, slot: str, info: TensorInfo) -> None:
    """Refuses per-channel quantization, under which a moved element would change its value."""
    if is_per_channel(info):
        raise op._error(slot, expected="plain, or quantized per tensor", got=info)


def fill_value(value: Any) -> float:
    # One NaN object, so that operators which hold it compare equal.
    return math.nan if math.isnan(result := number(value)) else result


def require_storable(op: Operator, name: str, value: float, info: TensorInfo) -> None:
    """Floats and quantized types round a real value. Plain integers must hold it exactly."""
    if info.quantization is None and info.dtype.kind in "biu":
        codes = None if info.dtype == BOOL else np.iinfo(info.dtype)
        low, high = (codes.min, codes.max) if codes else (0, 1)
        if not (low <= value <= high and value == int(value)):
            raise op._error(name, expected=f"a value of {info.dtype}", got=value)


def require_rank(op: Operator, slot: str, info: TensorInfo, rank: int, axes: str) -> None:
    if info.ndim != rank:
        raise op._error(slot, expected=f"of rank {rank}, {axes}", got=info)


def require_axis(op: Operator, slot: str, info: TensorInfo, axis: int) -> None:
    if not -info.ndim <= axis < info.ndim:
        raise op._error(slot, expected=f"a tensor with an axis {axis}", got=info)


def result_like(
    op: Operator,
    src: TensorInfo,
    dst: OutputInfo,
    shape: Sequence[int],
    natural: QuantizationInfo | None,
) -> TensorInfo:
    """A result of ``src``'s dtype. If quantized, it follows ``dst``, or defaults to ``natural``."""
    if src.quantization is None:
        return TensorInfo(shape, src.dtype)
    dtype = src.dtype if dst.dtype is None else dst.dtype
    quantization = dst.quantization or (natural if dtype == src.dtype else None)
    return quantized_result(op, shape, OutputInfo(dtype, quantization), QUANTIZED)


def quantized_result(
    op: Operator, shape: Sequence[int], dst: OutputInfo, dtypes: Sequence[DType]
) -> TensorInfo:
    if dst.dtype is None or dst.dtype not in dtypes or not is_per_tensor(dst):
        expected = (
            f"{names(dtypes)} with a per-tensor quantization, "
            "as in dst=OutputInfo(dtype, QuantizationInfo(scale, zero_point))"
        )
        raise op._error("dst", expected=expected, got=dst)
    return TensorInfo(shape, dst.dtype, dst.quantization)


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that NumPy would broadcast both to, if there is one."""
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(s)) + tuple(s) for s in (first, second)), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def channel_axis_of(layout: str) -> int:
    return -1 if layout == "nhwc" else 1


def channels_last(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    return tuple(shape) if layout.endswith("c") else (shape[0], *shape[2:], shape[1])


def in_layout(nhwc: Sequence[int], layout: str) -> tuple[int, ...]:
    return tuple(nhwc) if layout.endswith("c") else (nhwc[0], nhwc[-1], *nhwc[1:-1])
