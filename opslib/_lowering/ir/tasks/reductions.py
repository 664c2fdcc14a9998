"""The tasks of reductions and running sums."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from opslib._core.tensor_info import INT32, DType
from ..formulas.folds import Fold
from ..formulas.tracing import Formula, trace
from ..strides import dense_strides
from ..tensors import Tensor


class ArgCompare(NamedTuple):
    """How an argmax or argmin compares stored elements, so that only winners are converted."""

    # Whether a later element replaces an earlier one. It takes them in that order.
    beats: Formula
    # An element that beats no other.
    worst: float


@dataclass(frozen=True)
class Reduction:
    """``dst = finish(fold of load(element, position) over axes)``.

    The position, an int32, counts the elements of one fold in C order.
    """

    src: Tensor
    dst: Tensor
    axes: frozenset[int]
    fold: Fold
    load: Formula
    finish: Formula
    arg_compare: ArgCompare | None = None

    @property
    def dst_strides(self) -> list[int]:
        """The stride in ``dst`` for each axis of ``src``. It is zero on reduced axes."""
        kept = [1 if axis in self.axes else size for axis, size in enumerate(self.src.shape)]
        return [0 if axis in self.axes else step for axis, step in enumerate(dense_strides(kept))]

    def of_partial_results(self, partials: Tensor) -> "Reduction":
        """The reduction that combines ``partials``, in which each row covers some of the terms."""
        as_is = trace(lambda partial, position: partial, partials.dtype, INT32)
        return replace(self, src=partials, axes=frozenset({0}), load=as_is, arg_compare=None)


@dataclass(frozen=True)
class Scan:
    """Running sums along the middle axis of (outer, length, inner), in the dtype ``total``."""

    src: Tensor
    dst: Tensor
    total: DType
    exclusive: bool
    reverse: bool

    runs_in_place = True
