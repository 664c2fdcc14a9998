"""The tasks of activations, arithmetic, comparisons and conversions."""

from dataclasses import dataclass

from opslib._core.arrays import Array
from ..formulas.tracing import Formula
from ..tensors import Tensor


@dataclass(frozen=True)
class Map:
    """``dst = formula(*sources)``, with the sources broadcast. An array is a constant."""

    formula: Formula
    sources: tuple[Tensor | Array, ...]
    dst: Tensor
    pitch: int | None = None

    runs_in_place = True
