"""Weights that are quantized in blocks, from the forms in which files hold them."""

from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32, HALVES, INT8, UINT8, DType, OutputInfo
from opslib.ops.products import REDUCED_RANGE
from . import forms
from .values import Value, apply, constant

LEAST_BLOCK = 16


def unpacked_nibbles(packed: Value, count: int) -> Value:
    """The first ``count`` 4-bit codes of each row of bytes."""
    column = forms.unsqueeze(packed, [-1])
    pairs = forms.concat([column.combined("and", 15), column.combined("shift_right", 4)], -1)
    codes = forms.reshape(pairs, (packed.shape[0], 2 * packed.shape[1]))
    return forms.sliced(codes, {1: slice(count)})


def packed_codes(codes: Array, zero_points: Array | None) -> tuple[int, Value, Value | None]:
    """The bits, weights and zero points for a matrix of bytes whose default zero point is 0.

    Readers widen 4-bit codes to bytes, so it is their range that tells them apart.
    """
    zeros = np.zeros((1, 1), codes.dtype) if zero_points is None else zero_points
    low, high = int(min(codes.min(), zeros.min())), int(max(codes.max(), zeros.max()))
    shift = 0 if codes.dtype == UINT8 else 8
    if not 0 <= low + shift <= high + shift < 16:
        return 8, constant(codes), None if zero_points is None else constant(zeros)
    nibbles = np.pad((codes + shift).view(UINT8), ((0, 0), (0, codes.shape[1] % 2)))
    given = None if zero_points is None else constant(zeros + shift, UINT8)
    return 4, constant(nibbles[:, ::2] | nibbles[:, 1::2] << 4), given


def real_matrix(
    codes: Array, scales: Value, zero_points: Array | None, block: int, dtype: DType
) -> Value:
    """All rows, dequantized. A pass hands the codes to the products and gathers that read them."""
    if zero_points is None and codes.dtype == UINT8:
        zero_points = np.zeros(scales.shape, UINT8)
    bits, weights, zeros = packed_codes(codes, zero_points)
    return apply(
        ops.BlockGather(bits=bits, block=block, width=codes.shape[1]),
        weights=weights,
        scales=scales,
        zero_points=zeros,
        indices=forms.counting(len(codes)),
        dst=OutputInfo(dtype),
    )


def dynamic_layer(x: Value, weights: Value, bias: Value | None = None, **options: Any) -> Value:
    """A `DynamicFullyConnected`, which is told if its weights happen to have a reduced range."""
    is_reduced = weights.is_constant and weights.dtype == INT8 and weights.info.size > 0
    if is_reduced:
        codes = _stored(weights).data
        is_reduced = max(-int(codes.min()), int(codes.max())) <= REDUCED_RANGE
    op = ops.DynamicFullyConnected(**options, reduce_range=is_reduced)
    return apply(op, x, weights=weights, bias=bias)


def _stored(x: Value) -> Value:
    """The same elements in any order, which takes no copy."""
    origin = x.made_by(ops.Permute).get("src") or x.made_by(ops.Cast).get("src")
    return _stored(origin) if origin and origin.dtype == x.dtype else x


def narrowest(scales: Value) -> Value:
    """Scales in 16 bits if that is exact, as it is for a model that was trained in them."""
    for dtype in HALVES if scales.is_constant and scales.dtype == FLOAT32 else ():
        with np.errstate(all="ignore"):
            if np.array_equal(scales.data.astype(dtype).astype(FLOAT32), scales.data):
                return forms.cast(scales, dtype)
    return scales
