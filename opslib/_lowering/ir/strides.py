"""Index arithmetic that is done once, when a kernel is configured."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Dim(NamedTuple):
    """An axis of an iteration space, with its stride in each of several tensors."""

    size: int
    strides: tuple[int, ...]


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def pitched_strides(shape: Sequence[int], pitch: int | None) -> tuple[int, ...]:
    """As `dense_strides`, but with ``pitch`` elements from one row to the next if it is given."""
    return dense_strides(shape if pitch is None else (*shape[:-1], pitch))


def broadcast_strides(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """The strides of a dense tensor that is broadcast to ``rank`` axes."""
    pairs = zip(shape, dense_strides(shape), strict=True)
    return (0,) * (rank - len(shape)) + tuple(0 if size == 1 else step for size, step in pairs)


def collapse(shape: Sequence[int], *strides: Sequence[int]) -> list[Dim]:
    """The same space in the fewest axes: none of size one, and neighbours merged if they can be."""
    dims: list[Dim] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if dims and dims[-1].strides == tuple(size * step for step in steps):
            size *= dims.pop().size
        dims.append(Dim(size, steps))
    return dims


def in_rows(dims: Sequence[Dim], tensors: int) -> list[Dim]:
    """Adds an axis of size one, if needed, so that the last tensor's last axis has stride 1."""
    return [*dims] if dims and dims[-1].strides[-1] == 1 else [*dims, Dim(1, (1,) * tensors)]


def count(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def as_lines(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as (outer, length, inner), where ``length`` is the size of ``axis``."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
