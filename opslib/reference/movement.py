"""Operators that only move elements."""

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo
from .values import Value, store


def reshape(op: ops.Operator, src: Value, dst: TensorInfo) -> Array:
    return src.stored.reshape(dst.shape)


def permute(op: ops.Permute, src: Value, dst: TensorInfo) -> Array:
    return src.stored.transpose(op.order)


def pad(op: ops.Pad, src: Value, dst: TensorInfo) -> Array:
    if src.info == dst:
        return src.stored
    if op.mode != "constant":
        return np.pad(src.stored, op.widths, op.mode)
    fill = store(np.array(op.value, np.float64), dst) if dst.quantization else op.value
    result = np.full(dst.shape, fill, dst.dtype)
    spans = zip(op.widths, src.info.shape, strict=True)
    result[tuple(slice(ends[0], ends[0] + size) for ends, size in spans)] = src.stored
    return result
