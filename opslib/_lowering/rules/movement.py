"""The rules for copies, padding and changes of shape or order."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOAT64, FLOATS, INT64, TensorInfo
from opslib.ops._checks import channels_last, in_layout
from ..ir.formulas.quantization import quantize_even
from ..ir.formulas.tracing import Expr, setting, trace
from ..ir.plan import Plan
from ..ir.strides import broadcast_strides, dense_strides
from ..ir.tasks.elementwise import Map
from ..ir.tasks.movement import Border, Copy
from ..ir.tasks.reductions import Scan
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for
from .elementwise import lower_quantization


def is_view(op: ops.Operator, infos: Mapping[str, TensorInfo]) -> bool:
    """Whether the operator's output has exactly the bytes of its input."""
    copies = op == ops.Activation() and infos["src"] == infos["dst"]
    return copies or isinstance(op, ops.Reshape | ops.Flatten)


@rule_for(ops.Flatten, ops.Reshape)
def lower_reshape(plan: Plan[Any], op: ops.Operator, src: Tensor, dst: Tensor) -> None:
    plan.add(Copy.of_bytes(src, dst))


@rule_for(ops.Permute)
def lower_permute(plan: Plan[Any], op: ops.Permute, src: Tensor, dst: Tensor) -> None:
    permute_into(plan, src, dst, op.order)


def permute_into(plan: Plan[Any], src: Tensor, dst: Tensor, order: Sequence[int]) -> None:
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
    permute_into(plan, src, dst, order)
    return dst


def as_nhwc(plan: Plan[Any], src: Tensor, layout: str) -> Tensor:
    return permuted(plan, src, channels_last(range(len(layout)), layout))


@contextmanager
def written_as_nhwc(plan: Plan[Any], dst: Tensor, layout: str) -> Iterator[Tensor]:
    """An NHWC tensor to write, whose contents end up in ``dst``."""
    shape = channels_last(dst.shape, layout)
    if keeps_bytes(dst.shape, channels_last(range(len(layout)), layout)):
        yield dst.viewed(shape)
        return
    nhwc = temporary(TensorInfo(shape, dst.dtype))
    yield nhwc
    permute_into(plan, nhwc, dst, in_layout(range(len(layout)), layout))


@rule_for(ops.Pad)
def lower_pad(plan: Plan[Any], op: ops.Pad, src: Tensor, dst: Tensor) -> None:
    if src.shape == dst.shape:
        plan.add(Copy.of_bytes(src, dst))
    else:
        before = tuple(ends[0] for ends in op.widths)
        plan.add(Border(src, dst, before, op.mode, stored_number(op.value, dst.info)))


def stored_number(real: float, info: TensorInfo) -> Array:
    with np.errstate(over="ignore"):
        stored = np.array(real, np.float32 if info.quantization else info.dtype)
    return quantize_even(stored, info) if info.quantization else stored


@rule_for(ops.Slice)
def lower_slice(plan: Plan[Any], op: ops.Slice, src: Tensor, dst: Tensor) -> None:
    axes = list(zip(op._ranges(src.info), dense_strides(src.shape), strict=True))
    first = src.shifted(sum(part.start * stride for part, stride in axes))
    plan.add(
        Copy(
            first,
            dst,
            tuple(part.step * stride * (largest(part.length) > 1) for part, stride in axes),
        )
    )


def _as_rows(tensor: Tensor, axis: int) -> Tensor:
    return tensor.viewed((math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis:])))


@rule_for(ops.Concat)
def lower_concat(plan: Plan[Any], op: ops.Concat, dst: Tensor, **sources: Tensor) -> None:
    (rows, pitch), start = _as_rows(dst, op.axis).shape, 0
    for src in (sources[slot] for slot in op._slots.inputs if largest(sources[slot].info.size)):
        wanted = TensorInfo(src.shape, dst.dtype, dst.info.quantization)
        if src.info != wanted:
            given, src = src, temporary(wanted)
            lower_quantization(plan, op, given, src)
        width = _as_rows(src, op.axis).shape[1]
        part = dst.viewed((rows, width)).shifted(start).strided((pitch, 1))
        plan.add(Copy(src, part, (width, 1)))
        start += width


@rule_for(ops.Split)
def lower_split(plan: Plan[Any], op: ops.Split, src: Tensor, **outputs: Tensor) -> None:
    pitch, start = _as_rows(src, op.axis).shape[1], 0
    for slot in op._slots.outputs:
        if largest((part := _as_rows(outputs[slot], op.axis)).info.size):
            plan.add(Copy(src.shifted(start), part, (pitch, 1)))
        start += part.shape[1]


@rule_for(ops.BroadcastTo)
def lower_broadcast(plan: Plan[Any], op: ops.BroadcastTo, src: Tensor, dst: Tensor) -> None:
    plan.add(Copy(src, dst, broadcast_strides(src.shape, dst.info.ndim)))


@rule_for(ops.Tile)
def lower_tile(plan: Plan[Any], op: ops.Tile, src: Tensor, dst: Tensor) -> None:
    axes = []
    for times, size, stride in zip(op.repeats, src.shape, dense_strides(src.shape), strict=True):
        axes += [axis for axis in ((times, 0), (size, stride)) if axis[0] != 1]
    plan.add(Copy(src, dst.viewed([size for size, _ in axes]), tuple(step for _, step in axes)))


@rule_for(ops.DepthToSpace, ops.SpaceToDepth)
def lower_blocks(
    plan: Plan[Any], op: ops.DepthToSpace | ops.SpaceToDepth, src: Tensor, dst: Tensor
) -> None:
    # Both sides are permutations of six axes: n, h, w, c, and y and x within a block.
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


@rule_for(ops.Range)
def lower_range(plan: Plan[Any], op: ops.Range, dst: Tensor) -> None:
    wide = FLOAT64 if dst.dtype in FLOATS else INT64

    def number(position: Expr) -> Expr:
        return (setting(op.start, wide) + position.to(wide) * setting(op.step, wide)).to(dst.dtype)

    positions: Any = np.zeros((), INT64) if dst.shape == (1,) else counting(plan, dst.info.size)
    plan.add(Map(trace(number, INT64), (positions,), dst))


def counting(plan: Plan[Any], count: int) -> Tensor:
    """A temporary vector of the int64 numbers from 0 on."""
    ones, sums = (temporary(TensorInfo((1, count, 1), INT64)) for _ in range(2))
    if largest(count):
        plan.add(Map(trace(lambda x: x, INT64), (np.ones((), INT64),), ones))
        plan.add(Scan(ones, sums, INT64, exclusive=True, reverse=False))
    return sums.viewed((count,))


def flat_planes(images: Tensor, layout: str) -> Tensor:
    """A view with one axis for the rows and the columns."""
    axis, shape = layout.index("h"), images.shape
    return images.reshaped((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))
