"""Strategies for the parameters, infos and shapes that several families share."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops, reference
from opslib._core.arrays import Array
from opslib._core.tensor_info import BYTES, INT16, DType, OutputInfo, QuantizationInfo, TensorInfo
from opslib.ops._checks import Layout
from opslib.ops.elementwise import PARAMETERS, Function
from .._strategies import quantizations, rarely, shapes, tensor_infos

layouts = st.sampled_from(get_args(Layout))


# These jump, diverge or oscillate, so they can magnify a last-bit error without bound.
_ILL_CONDITIONED = (
    "floor",
    "ceil",
    "round",
    "sign",
    "reciprocal",
    "rsqrt",
    "log",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "acosh",
    "atanh",
    "cosh",
)


@st.composite
def activations(draw: st.DrawFn, without: Sequence[str] = ()) -> ops.Activation:
    function = draw(st.sampled_from([name for name in get_args(Function) if name not in without]))
    values = st.sampled_from([1.0, 0.5, 0.2, 3.0, -1.5])
    settings = {name: draw(values) for name in PARAMETERS.get(function, ()) if draw(st.booleans())}
    if settings.get("min", -np.inf) > settings.get("max", np.inf):
        settings = {"min": settings["max"], "max": settings["min"]}
    return ops.Activation(function, **settings)


fused_clamps: st.SearchStrategy[Any] = st.sampled_from([None, "relu", "relu6"])
fused_activations: st.SearchStrategy[Any] = st.one_of(
    fused_clamps, activations(without=_ILL_CONDITIONED)
)


def numeric(draw: st.DrawFn, dtype: DType, shape: Any = None) -> TensorInfo:
    """An info that is quantized if its dtype can be."""
    return draw(tensor_infos([dtype], shape, quantized=True))


def requantized(draw: st.DrawFn, src: TensorInfo, *, required: bool = False) -> OutputInfo:
    """A request for an output of ``src``'s kind, often with another quantization."""
    if src.quantization is None or not (required or draw(st.booleans())):
        return OutputInfo()
    dtype = draw(st.sampled_from([src.dtype, src.dtype, *BYTES]))
    return OutputInfo(dtype, draw(quantizations(dtype)))


def spanning(
    draw: st.DrawFn, op: ops.Operator, inputs: dict[str, Array], **infos: Any
) -> OutputInfo:
    """A quantized output whose range covers most results, so that few of them saturate."""
    dtype = draw(st.sampled_from([*BYTES, *BYTES, INT16]))
    coarse = OutputInfo("int32")
    sums = reference.run(op, inputs, **infos, dst=coarse)["dst"].astype(np.float64)
    first, second = (infos[slot].quantization for slot in op._slots.inputs[:2])
    typical = np.abs(sums).mean() * first.scale * np.mean(second.scale) if sums.size else 0
    scale = (typical or 1) / draw(st.sampled_from([32, 100, 4, 1000])) / 256 ** (dtype.itemsize - 1)
    zero_point = draw(quantizations(dtype)).zero_point
    return OutputInfo(dtype, QuantizationInfo(scale, zero_point))


def line_shape(draw: st.DrawFn, min_rank: int) -> tuple[int, ...]:
    return draw(shapes(min_rank, 5, most=100_000 if rarely(draw) else 6000))


def any_axis(draw: st.DrawFn, rank: int) -> int:
    return draw(st.one_of(st.just(-1), st.integers(-rank, rank - 1)))


def image_count(draw: st.DrawFn) -> int:
    return 0 if rarely(draw) and draw(st.booleans()) else draw(st.integers(1, 2))
