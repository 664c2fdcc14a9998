"""Strategies for quantizations, infos and tensors."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from opslib._core.arguments import parse, several
from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    DTYPES,
    QUANTIZED,
    QuantizationInfo,
    TensorInfo,
    element_type,
    kind_of,
)

# Vector bodies and tails disagree most just around multiples of a register's width.
sizes = st.one_of(st.integers(1, 9), st.sampled_from([15, 16, 17, 24, 31, 32, 33, 40, 64, 65, 130]))
scale_values = st.one_of(st.sampled_from([1.0, 0.5, 0.1, 1 / 256]), st.floats(2**-8, 4, width=32))


@st.composite
def shapes(
    draw: st.DrawFn, min_rank: int = 0, max_rank: int = 4, *, empty: bool = True, most: int = 6000
) -> tuple[int, ...]:
    """Shapes of at most ``most`` elements, now and then of none."""
    shape, room = [], most
    for _ in range(draw(st.integers(min_rank, max_rank))):
        shape.append(min(draw(sizes), room))
        room //= shape[-1]
    if empty and shape and rarely(draw):
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(reversed(shape))


def rarely(draw: st.DrawFn) -> bool:
    return draw(st.sampled_from([False] * 11 + [True]))


@st.composite
def quantizations(
    draw: st.DrawFn, dtype: DTypeLike, shape: Sequence[int] = (), axis: int | None = None
) -> QuantizationInfo:
    """Quantizations for ``dtype``: per tensor, or per channel along ``axis`` of ``shape``."""
    codes = np.iinfo(element_type(dtype))
    middle = (codes.min + codes.max + 1) // 2
    zero_points = st.one_of(
        st.sampled_from([0, middle, codes.min, codes.max]), st.integers(codes.min, codes.max)
    )
    scale = draw(scale_values) * 2.0 ** (8 - codes.bits)
    if axis is None:
        return QuantizationInfo(scale, draw(zero_points))
    rng = np.random.default_rng(draw(st.integers(0, 255)))
    return QuantizationInfo(scale * rng.uniform(0.5, 2, shape[axis]), draw(zero_points), axis)


@st.composite
def tensor_infos(
    draw: st.DrawFn,
    dtypes: Sequence[DTypeLike] = DTYPES,
    shape: st.SearchStrategy[tuple[int, ...]] | Sequence[int] | None = None,
    *,
    quantized: bool | None = None,
) -> TensorInfo:
    """Infos of one of ``dtypes``. Where it can carry one, ``quantized`` asks for a quantization."""
    dtype = draw(st.sampled_from(parse("tensor_infos", "dtypes", several(element_type), dtypes)))
    shape = shapes() if shape is None else shape
    drawn = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    if dtype in QUANTIZED and (draw(st.booleans()) if quantized is None else quantized):
        return TensorInfo(drawn, dtype, draw(quantizations(dtype)))
    return TensorInfo(drawn, dtype)


@st.composite
def tensors(draw: st.DrawFn, info: TensorInfo, *, extremes: bool = True) -> Array:
    """Arrays for ``info``: a ramp or seeded noise, with a few chosen elements planted in it.

    With ``extremes`` those include NaN, the infinities and the ends of the integer range.
    """
    dtype, seed = info.dtype, draw(st.integers(0, 2**16))
    rng = np.random.default_rng(seed)
    values: Array
    if seed == 0:
        values = np.arange(info.size) % 7 - (0 if dtype.kind in "ub" else 3)
    elif kind_of(dtype) in "fc":
        values = rng.standard_normal(info.size) * (1, 1, 8, 0.05)[seed % 4]
    elif dtype.kind == "b":
        values = rng.random(info.size) < (0.5, 0.02, 0.98)[seed % 3]
    else:
        codes = np.iinfo(dtype)
        low, high = (codes.min, codes.max) if dtype.itemsize <= 2 else (max(codes.min, -999), 999)
        values = rng.integers(low, high, info.size, endpoint=True)
    array = values.astype(dtype)

    planted: list[float] = [0, 1]
    if extremes and kind_of(dtype) in "fc":
        planted += [-0.0, 100, -100, 1e-6, np.inf, -np.inf, np.nan]
    elif extremes and dtype.kind != "b":
        planted += [np.iinfo(dtype).min, np.iinfo(dtype).max]
    if info.size:
        places = st.tuples(st.integers(-info.size, info.size - 1), st.sampled_from(planted))
        for position, value in draw(st.lists(places, max_size=3)):
            array[position] = value
    return array.reshape(info.shape)
