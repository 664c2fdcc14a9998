"""The tasks of the gathers and TopK."""

from dataclasses import dataclass

from opslib._core.arrays import Array
from ..formulas.tracing import Formula
from ..strides import LoopAxis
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
    """Fills ``dst`` with rows of ``width`` unsigned words of ``src``, which is not empty.

    ``walk`` loops over those rows, with strides in ``src`` and in ``indices``. Each row reads one
    index for each of ``axes``, which give sizes and strides in ``src``. A negative index counts
    from the end. If an index is out of range, every word of the row is ``fill``.
    """

    src: Tensor
    indices: Tensor
    dst: Tensor
    walk: tuple[LoopAxis, ...]
    width: int
    axes: tuple[LoopAxis, ...]
    fill: Array
