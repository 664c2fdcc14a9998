"""Slices, concatenation, repetition and blocks: each a strided copy."""

import math
from collections.abc import Sequence
from typing import Any

from .. import ops
from .._tensor_info import TensorInfo
from ..ops._rules import channels_last
from .conversions import lower_quantization
from .plan import Plan, Tensor, temporary
from .strides import broadcast_strides, dense_strides
from .tasks import Copy


def lower_slice(plan: Plan[Any], op: ops.Slice, src: Tensor, dst: Tensor) -> None:
    axes = list(zip(op._ranges(src.info), dense_strides(src.shape), strict=True))
    first = src.shifted(sum(part.start * stride for part, stride in axes))
    plan.add(Copy(first, dst, tuple(part.step * stride * (len(part) > 1) for part, stride in axes)))


def _as_rows(tensor: Tensor, axis: int) -> Tensor:
    return tensor.viewed((math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis:])))


def lower_concat(plan: Plan[Any], op: ops.Concat, dst: Tensor, **sources: Tensor) -> None:
    (rows, pitch), start = _as_rows(dst, op.axis).shape, 0
    for src in (sources[slot] for slot in op._slots.inputs if sources[slot].info.size):
        wanted = TensorInfo(src.shape, dst.dtype, dst.info.quantization)
        if src.info != wanted:
            given, src = src, temporary(wanted)
            lower_quantization(plan, op, given, src)
        width = src.info.size // rows
        part = dst.viewed((rows, width)).shifted(start)
        plan.add(Copy(src, part, (width, 1), pitch if rows > 1 and width < pitch else None))
        start += width


def lower_split(plan: Plan[Any], op: ops.Split, src: Tensor, **outputs: Tensor) -> None:
    pitch, start = _as_rows(src, op.axis).shape[1], 0
    for slot in op._slots.outputs:
        if (part := _as_rows(outputs[slot], op.axis)).info.size:
            plan.add(Copy(src.shifted(start), part, (pitch, 1)))
        start += part.shape[1]


def lower_broadcast(plan: Plan[Any], op: ops.BroadcastTo, src: Tensor, dst: Tensor) -> None:
    plan.add(Copy(src, dst, broadcast_strides(src.shape, dst.info.ndim)))


def lower_tile(plan: Plan[Any], op: ops.Tile, src: Tensor, dst: Tensor) -> None:
    axes = []
    for times, size, stride in zip(op.repeats, src.shape, dense_strides(src.shape), strict=True):
        axes += [axis for axis in ((times, 0), (size, stride)) if axis[0] > 1]
    plan.add(Copy(src, dst.viewed([size for size, _ in axes]), tuple(step for _, step in axes)))


def lower_blocks(
    plan: Plan[Any], op: ops.DepthToSpace | ops.SpaceToDepth, src: Tensor, dst: Tensor
) -> None:
    # Both sides have the same six axes. Those of a block are y and x.
    spreads = isinstance(op, ops.DepthToSpace)
    images, height, width, depth = channels_last((src if spreads else dst).shape, op.layout)
    extents = images, height, width, depth // op.size**2, op.size, op.size
    sizes = dict(zip("nhwcyx", extents, strict=True))
    channels = "yxc" if op.order == "dcr" else "cyx"
    deep, wide = (
        (f"nhw{channels}", "nhywxc") if op.layout == "nhwc" else (f"n{channels}hw", "nchywx")
    )
    read, written = (deep, wide) if spreads else (wide, deep)

    def shape(axes: str) -> Sequence[int]:
        return [sizes[axis] for axis in axes]

    strides = dict(zip(read, dense_strides(shape(read)), strict=True))
    plan.add(Copy(src, dst.viewed(shape(written)), tuple(strides[axis] for axis in written)))
