"""The tasks of the gathers and TopK."""

from dataclasses import dataclass

from opslib._core.arrays import Array
from ..formulas.tracing import Formula
from ..strides import Dim
from ..tensors import Tensor


@dataclass(frozen=True)
class Ranking:
    """The positions of the largest ``load(element)`` in each row of ``src``, the largest first.

    ``dst`` is int32, (rows, wanted). ``load`` gives an int32. Ties go to the lower position.
    """

    src: Tensor
    dst: Tensor
    load: Formula


@dataclass(frozen=True)
class Gather:
    """Fills ``dst`` with rows of ``width`` unsigned words of ``src``.

    ``walk`` runs over those rows, with strides in ``src`` and in ``indices``. There lies an index
    for each of ``axes``, which have strides in ``src`` too. A negative index counts from the end.
    If one is out of range, every word of the row is ``fill``. ``src`` is not empty.
    """

    src: Tensor
    indices: Tensor
    dst: Tensor
    walk: tuple[Dim, ...]
    width: int
    axes: tuple[Dim, ...]
    fill: Array
