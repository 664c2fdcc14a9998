"""Where the elements of a strided tensor lie, and whether two tensors share any."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .sizes import indicator, largest, size_max, size_min, smallest

# The question is NP-hard, though never slow for slices. Views that take longer count as sharing.
_MAX_WORK = 100_000


class Layout(NamedTuple):
    """``strides`` count bytes."""

    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @property
    def span(self) -> tuple[int, int]:
        """How many bytes lie before the first element, and from the lowest to beyond the last."""
        reaches = [size_max(n - 1, 0) * x for n, x in zip(self.shape, self.strides, strict=True)]
        before = -sum(size_min(reach, 0) for reach in reaches)
        after = sum(size_max(reach, 0) for reach in reaches) + self.itemsize
        is_filled = indicator(math.prod(self.shape))
        return before * is_filled, (before + after) * is_filled

    @property
    def may_repeat(self) -> bool:
        """False if each axis steps over all of the narrower ones, so that no two elements meet."""
        axes = [
            (abs(x), n) for n, x in zip(self.shape, self.strides, strict=True) if largest(n) > 1
        ]
        reach = self.itemsize
        for stride, size in sorted(axes, key=lambda axis: largest(axis[0])):
            if smallest(stride - reach) < 0:
                return bool(largest(math.prod(self.shape)))
            reach += (size - 1) * stride
        return False


def dense_strides(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def share_bytes(first: Layout, second: Layout, distance: int) -> bool:
    """``distance`` is from the first element of one to that of the other."""

    def array(layout: Layout, address: int) -> np.ndarray:
        # NumPy only compares the addresses, so no memory has to be there.
        fields = {"shape": tuple(layout.shape), "strides": tuple(layout.strides), "version": 3}
        fields |= {"typestr": f"|V{layout.itemsize}", "data": (2**48 + address, True)}
        return np.asarray(SimpleNamespace(__array_interface__=fields))

    try:
        return np.shares_memory(array(first, 0), array(second, distance), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
