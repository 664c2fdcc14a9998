"""The references of writing by index, one update at a time."""

from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import name_of
from opslib._core.tensor_info import TensorInfo, zero_points
from opslib._errors import OutOfRangeError
from opslib.ops.scatter import Scattering
from ._values import Value, reference_for

_COMBINERS: dict[str, Any] = {
    "none": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def _scattered(op: Scattering, src: Array, places: Array, updates: Array) -> Array:
    """Each row of ``places`` has a position on the leading axes of ``src``."""
    result, sizes = src.copy(), np.array(src.shape[: places.shape[1]])
    found = ((-sizes <= places) & (places < sizes)).all(1)
    if op.out_of_range == "error" and src.size and not found.all():
        raise OutOfRangeError(f"{name_of(op)}: the index {places[~found][0]} is out of range")
    slices = updates.reshape(len(places), *src.shape[len(sizes) :])
    for place, update in zip(map(tuple, places[found]), slices[found], strict=True):
        result[place] = _COMBINERS[op.reduction](result[place], update)
    return result


@reference_for(ops.ScatterNd)
def scatter_nd(
    op: ops.ScatterNd, src: Value, indices: Value, updates: Value, dst: TensorInfo
) -> Array:
    return _scattered(
        op, src.stored, indices.stored.reshape(-1, indices.info.shape[-1]), updates.stored
    )


def _along(op: ops.ScatterElements, src: Array, indices: Array, updates: Array) -> Array:
    places = np.indices(indices.shape)
    places[op.axis] = indices
    return _scattered(op, src, places.reshape(indices.ndim, indices.size).T, updates)


@reference_for(ops.ScatterElements)
def scatter_elements(
    op: ops.ScatterElements, src: Value, indices: Value, updates: Value, dst: TensorInfo
) -> Array:
    return _along(op, src.stored, indices.stored, updates.stored)


@reference_for(ops.MaxUnpool2d)
def unpool(op: ops.MaxUnpool2d, src: Value, indices: Value, dst: TensorInfo) -> Array:
    axis, zeros = op.layout.index("h"), np.full(dst.shape, zero_points(dst), dst.dtype)
    flat = (
        x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
        for x in (zeros, indices.stored, src.stored)
    )
    return _along(ops.ScatterElements(axis), *flat).reshape(dst.shape)
