"""Operators that only move elements, and the changes of layout that other operators need."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import ops
from .._arrays import Array
from .._tensor_info import TensorInfo
from ..ops._rules import channels_last
from .plan import Plan, Tensor, temporary
from .quantization import quantize_even
from .strides import dense_strides
from .tasks import Border, Copy


def move(plan: Plan[Any], src: Tensor, dst: Tensor) -> None:
    plan.add(Copy(src, dst, dense_strides(dst.shape)))


def is_view(op: ops.Operator, infos: Mapping[str, TensorInfo]) -> bool:
    """Whether the operator's output is the very bytes of its input."""
    copies = op == ops.Activation() and infos["src"] == infos["dst"]
    return copies or isinstance(op, ops.Reshape | ops.Flatten)


def lower_reshape(plan: Plan[Any], op: ops.Operator, src: Tensor, dst: Tensor) -> None:
    move(plan, src, dst)


def lower_permute(plan: Plan[Any], op: ops.Permute, src: Tensor, dst: Tensor) -> None:
    _permute(plan, src, dst, op.order)


def lower_pad(plan: Plan[Any], op: ops.Pad, src: Tensor, dst: Tensor) -> None:
    if src.shape == dst.shape:
        move(plan, src, dst)
    else:
        before = tuple(ends[0] for ends in op.widths)
        plan.add(Border(src, dst, before, op.mode, _stored(op.value, dst.info)))


def _stored(real: float, info: TensorInfo) -> Array:
    with np.errstate(over="ignore"):
        stored = np.array(real, np.float32 if info.quantization else info.dtype)
    return quantize_even(stored, info) if info.quantization else stored


def _permute(plan: Plan[Any], src: Tensor, dst: Tensor, order: Sequence[int]) -> None:
    strides = dense_strides(src.shape)
    plan.add(Copy(src, dst, tuple(strides[axis] for axis in order)))


def keeps_bytes(shape: Sequence[int], order: Sequence[int]) -> bool:
    moving = [axis for axis in order if shape[axis] != 1]
    return moving == sorted(moving) or 0 in shape


def permuted(plan: Plan[Any], src: Tensor, order: Sequence[int]) -> Tensor:
    """The elements of ``src`` with their axes reordered, copied only if they must be."""
    shape = [src.shape[axis] for axis in order]
    if keeps_bytes(src.shape, order):
        return src.viewed(shape)
    dst = temporary(TensorInfo(shape, src.dtype))
    _permute(plan, src, dst, order)
    return dst


def as_nhwc(plan: Plan[Any], src: Tensor, layout: str) -> Tensor:
    return permuted(plan, src, channels_last(range(4), layout))


@contextmanager
def written_as_nhwc(plan: Plan[Any], dst: Tensor, layout: str) -> Iterator[Tensor]:
    """An NHWC tensor to write, whose contents end up in ``dst``."""
    shape = channels_last(dst.shape, layout)
    if keeps_bytes(dst.shape, channels_last(range(4), layout)):
        yield dst.viewed(shape)
        return
    nhwc = temporary(TensorInfo(shape, dst.dtype))
    yield nhwc
    _permute(plan, nhwc, dst, (0, 3, 1, 2))
