"""The tasks of resizing."""

from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.arrays import Array
from ..formulas.tracing import Formula
from ..tensors import Tensor


class Taps(NamedTuple):
    """For each output along an axis, the one or two input cells it reads, and the second's weight.

    The second cell is the same as the first, or the next one.
    """

    cells: Array
    weights: Array


class Mixing(NamedTuple):
    """``blend(first, second, weight)`` interpolates loaded cells along x, and then along y."""

    load: Formula
    blend: Formula
    finish: Formula


@dataclass(frozen=True)
class Resampling:
    """Resizes NHWC images. Without ``mixing``, each output is a copy of one cell."""

    src: Tensor
    dst: Tensor
    rows: Taps
    columns: Taps
    mixing: Mixing | None
