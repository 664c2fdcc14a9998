"""The gathers and TopK, by NumPy's own indexing and sorting."""

from collections.abc import Sequence

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import name_of
from opslib._core.tensor_info import FLOATS, TensorInfo, zero_points
from opslib._errors import OutOfRangeError
from opslib.ops.indexing import Indexing
from ._values import Value, reference_for


def _check_range(op: Indexing, indices: Value, sizes: Sequence[int], dst: TensorInfo) -> None:
    """``sizes`` are those of the indexed axes, and broadcast along the last axis of indices."""
    limit = np.array(sizes, np.int64)
    is_outside = (indices.stored >= limit) | (indices.stored < -limit * op.allow_negative)
    if op.out_of_range == "error" and dst.size and is_outside.any():
        index = np.broadcast_to(indices.stored, is_outside.shape)[is_outside][0]
        raise OutOfRangeError(f"{name_of(op)}: index {index} is out of range for {tuple(sizes)}")


def _fetch(src: Value, positions: Sequence[Array], dst: TensorInfo) -> Array:
    """The slices at ``positions``, which has an array for each leading axis. They broadcast."""
    positions = np.broadcast_arrays(*(np.asarray(at, np.int64) for at in positions))
    found = np.ones(positions[0].shape, bool)
    for at, size in zip(positions, src.info.shape, strict=False):
        found &= (-size <= at) & (at < size)
    shape = found.shape + src.info.shape[len(positions) :]
    result = np.full(shape, zero_points(src.info), dst.dtype)
    result[found] = src.stored[tuple(at[found] for at in positions)]
    return result


@reference_for(ops.Gather)
def gather(op: ops.Gather, src: Value, indices: Value, dst: TensorInfo) -> Array:
    axis, shape = op.axis % src.info.ndim, indices.info.shape
    _check_range(op, indices, [src.info.shape[axis]], dst)
    batch, own = shape[: op.batch_dims], shape[op.batch_dims :]
    leading = np.indices(src.info.shape[:axis] + own, sparse=True)[:axis]
    chosen = indices.stored.reshape(batch + (1,) * (axis - len(batch)) + own)
    return _fetch(src, [*leading, chosen], dst)


@reference_for(ops.GatherElements)
def gather_elements(op: ops.GatherElements, src: Value, indices: Value, dst: TensorInfo) -> Array:
    _check_range(op, indices, [src.info.shape[op.axis]], dst)
    positions = list(np.indices(dst.shape, sparse=True))
    positions[op.axis] = indices.stored
    return _fetch(src, positions, dst)


@reference_for(ops.GatherNd)
def gather_nd(op: ops.GatherNd, src: Value, indices: Value, dst: TensorInfo) -> Array:
    _check_range(op, indices, src.info.shape[op.batch_dims :][: indices.info.shape[-1]], dst)
    batch = np.indices(indices.info.shape[:-1], sparse=True)[: op.batch_dims]
    return _fetch(src, [*batch, *np.moveaxis(indices.stored, -1, 0)], dst)


@reference_for(ops.TopK)
def top_k(op: ops.TopK, src: Value, values: TensorInfo, indices: TensorInfo) -> tuple[Array, ...]:
    keys = src.real if src.info.dtype in FLOATS else src.stored
    # Equal elements share a level, and NaN has the highest.
    levels = np.unique(keys, return_inverse=True)[1].reshape(src.info.shape)
    order = np.argsort(-levels if op.largest else levels, axis=op.axis, kind="stable")
    best = order.take(np.arange(op.k), axis=op.axis)
    return np.take_along_axis(src.stored, best, op.axis), best.astype(np.int32)
