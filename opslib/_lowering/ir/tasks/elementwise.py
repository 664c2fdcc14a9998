"""The tasks of activations, arithmetic, comparisons and conversions."""

from dataclasses import dataclass

from opslib._core.arrays import Array
from opslib._core.sizes import largest
from ..formulas.tracing import Formula
from ..tensors import Tensor

_SHORT_ROW = 8


@dataclass(frozen=True)
class Map:
    """``dst = formula(*sources)``, with the sources broadcast. An array is a constant."""

    formula: Formula
    sources: tuple[Tensor | Array, ...]
    dst: Tensor

    runs_in_place = True

    def takes(self, field: str, tensor: Tensor) -> bool:
        # Vectors run along the rows, so short ones are better made dense first.
        return largest(tensor.run) >= min(_SHORT_ROW, largest(tensor.info.size))
