"""The tasks of resizing."""

from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.arrays import Array
from ..formulas.tracing import Formula
from ..tensors import Tensor


class Taps(NamedTuple):
    """For each output of an axis, its one cell, or its two and the second's weight.

    Two cells are equal, or else the second follows the first.
    """

    cells: Array
    weights: Array


class Mixing(NamedTuple):
    """``blend(first, second, weight)`` works on what ``load`` gives: across, and then down."""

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
