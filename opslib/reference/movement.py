"""Operators that only move elements."""

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo
from .values import Value


def reshape(op: ops.Operator, src: Value, dst: TensorInfo) -> Array:
    return src.stored.reshape(dst.shape)


def permute(op: ops.Permute, src: Value, dst: TensorInfo) -> Array:
    return src.stored.transpose(op.order)
