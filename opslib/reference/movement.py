"""Operators that only move elements."""

from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo, kind_of
from opslib.ops._checks import stored_alike
from ._values import Value, reference_for, store
from ._windows import to_nhwc


@reference_for(ops.Flatten, ops.Reshape)
def reshape(op: ops.Operator, src: Value, dst: TensorInfo) -> Array:
    return src.stored.reshape(dst.shape)


@reference_for(ops.Permute)
def permute(op: ops.Permute, src: Value, dst: TensorInfo) -> Array:
    return src.stored.transpose(op.order)


@reference_for(ops.Pad)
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


@reference_for(ops.Slice)
def slice_of(op: ops.Slice, src: Value, dst: TensorInfo) -> Array:
    slices: Any = op.slices
    return src.stored[tuple(slice(*bounds) for bounds in slices)]


@reference_for(ops.Concat)
def concat(op: ops.Concat, dst: TensorInfo, **sources: Value) -> Array:
    def converted(part: Value) -> Array:
        return part.stored if stored_alike(part.info, dst) else store(part.real, dst)

    return np.concatenate([converted(part) for part in sources.values()], op.axis)


@reference_for(ops.Split)
def split(op: ops.Split, src: Value, **outputs: TensorInfo) -> tuple[Array, ...]:
    cuts = op.parts if isinstance(op.parts, int) else np.cumsum(op.parts)[:-1]
    return tuple(np.split(src.stored, cuts, op.axis))


@reference_for(ops.Tile)
def tile(op: ops.Tile, src: Value, dst: TensorInfo) -> Array:
    return np.tile(src.stored, op.repeats)


@reference_for(ops.BroadcastTo)
def broadcast(op: ops.BroadcastTo, src: Value, dst: TensorInfo) -> Array:
    return np.broadcast_to(src.stored, op.shape)


@reference_for(ops.DepthToSpace, ops.SpaceToDepth)
def blocks(op: ops.DepthToSpace | ops.SpaceToDepth, src: Value, dst: TensorInfo) -> Array:
    result = np.empty(dst.shape, dst.dtype)
    source, target = to_nhwc(src.stored, op.layout), to_nhwc(result, op.layout)
    cells, channels = op.size**2, min(source.shape[-1], target.shape[-1])
    for cell in range(cells if result.size else 0):
        in_space = np.s_[:, cell // op.size :: op.size, cell % op.size :: op.size]
        run = slice(cell * channels, (cell + 1) * channels)
        in_depth = np.s_[..., run if op.order == "dcr" else slice(cell, None, cells)]
        if isinstance(op, ops.DepthToSpace):
            target[in_space] = source[in_depth]
        else:
            target[in_depth] = source[in_space]
    return result


@reference_for(ops.Range)
def range_of(op: ops.Range, dst: TensorInfo) -> Array:
    positions: Array = np.arange(
        dst.size, dtype=np.float64 if kind_of(dst.dtype) == "f" else np.int64
    )
    return (op.start + positions * op.step).astype(dst.dtype)
