"""Sliding windows, one tap at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opslib._core.arrays import Array
from opslib.ops._checks import channels_last, in_layout
from opslib.ops._sliding import Axis


def to_nhwc(x: Array, layout: str) -> Array:
    return x.transpose(channels_last(range(x.ndim), layout))


def from_nhwc(x: Array, layout: str) -> Array:
    return x.transpose(in_layout(range(x.ndim), layout))


def positions(axis: Axis, tap: int) -> Array:
    """The cell that one tap reads for each output."""
    return np.arange(axis.outputs) * axis.stride - axis.before + tap * axis.dilation


def taps(x: Array, *axes: Axis) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap of the window, what it reads of channels-last ``x`` for all the outputs."""

    def index(axis: Axis, tap: int) -> Array:
        cells = positions(axis, tap)
        return np.where((cells >= 0) & (cells < axis.size), cells, axis.size)

    fringed = np.pad(x, [(0, 0), *[(0, 1)] * len(axes), (0, 0)])
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        cells: Any = slice(None), *np.ix_(*map(index, axes, tap))
        yield tap, fringed[cells]
