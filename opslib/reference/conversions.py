"""Quantize, Dequantize and Cast."""

import math

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo
from .values import Value, store


def requantize(op: ops.Operator, src: Value, dst: TensorInfo) -> Array:
    return src.stored if src.info == dst else store(src.real, dst)


def cast(op: ops.Cast, src: Value, dst: TensorInfo) -> Array:
    if dst.dtype.kind in "fb":
        return src.stored.astype(dst.dtype)
    codes = np.iinfo(dst.dtype)
    # Python's numbers compare exactly, where float64 cannot hold the 64-bit limits.
    values = [
        0 if math.isnan(x) else int(min(max(x, codes.min), codes.max))
        for x in src.stored.ravel().tolist()
    ]
    return np.array(values, dst.dtype).reshape(dst.shape)
