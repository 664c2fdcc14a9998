"""Index arithmetic that is done once, when a kernel is configured."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opslib._core.layouts import dense_strides as dense_strides
from opslib._core.sizes import exact_quotient, largest, smallest


class LoopAxis(NamedTuple):
    """An axis of an iteration space, with its stride in each of several tensors."""

    size: int
    strides: tuple[int, ...]


def broadcast_strides(
    shape: Sequence[int], rank: int, strides: Sequence[int] | None = None
) -> tuple[int, ...]:
    """The strides of a tensor, by default a dense one, that is broadcast to ``rank`` axes."""
    pairs = zip(shape, strides or dense_strides(shape), strict=True)
    return (0,) * (rank - len(shape)) + tuple(0 if size == 1 else step for size, step in pairs)


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def collapse(shape: Sequence[int], *strides: Sequence[int]) -> list[LoopAxis]:
    """The same space in the fewest axes: none of size one, and neighbours merged if they can be."""
    dims: list[LoopAxis] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if dims and dims[-1].strides == tuple(size * step for step in steps):
            size *= dims.pop().size
        dims.append(LoopAxis(size, steps))
    return dims


def in_rows(dims: Sequence[LoopAxis], tensors: int) -> list[LoopAxis]:
    """Adds an axis of size one, if needed, so that the last tensor's last axis has stride 1."""
    return [*dims] if dims and dims[-1].strides[-1] == 1 else [*dims, LoopAxis(1, (1,) * tensors)]


def count(dims: Sequence[LoopAxis]) -> int:
    return math.prod(dim.size for dim in dims)


def as_lines(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as (outer, length, inner), where ``length`` is the size of ``axis``."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def restrided(
    axes: Sequence[LoopAxis], shape: Sequence[int], strides: Sequence[int], offset: int
) -> tuple[tuple[int, ...], int] | None:
    """The strides and the offset of a view once its elements lie elsewhere, if it has any then.

    ``axes`` are collapsed, with a dense stride in the old memory and any stride in the new one.
    Each axis of the view must run along one of them, and never carry into the next.
    """
    starts: list[int] = []
    for size, (dense, _) in reversed(axes):
        starts.insert(0, offset // dense % size if dense != axes[0].strides[0] else offset // dense)
    lows, highs, result = [*starts], [*starts], []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1 or stride == 0:
            result.append(0)
            continue
        quotients = ((n, exact_quotient(stride, axis.strides[0])) for n, axis in enumerate(axes))
        n, steps = next(((n, x) for n, x in quotients if x is not None), (0, None))
        if steps is None:
            return None
        (lows if largest(steps) < 0 else highs)[n] += (size - 1) * steps
        result.append(steps * axes[n].strides[1])
    for axis, low, high in zip(axes, lows, highs, strict=True):
        if smallest(low) < 0 or largest(high - axis.size) >= 0:
            return None
    return tuple(result), sum(at * axis.strides[1] for at, axis in zip(starts, axes, strict=True))
