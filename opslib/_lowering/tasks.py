"""Tasks: the few generic computations that all operators come down to.

A backend implements these, and knows nothing of layouts, activations or quantization. Those of the
detection operators are in `box_tasks`.

A task with a ``pitch`` writes a part of a wider tensor: the rows of ``dst``, along its last axis,
start that many elements apart. One that ``runs_in_place`` may write ``dst`` over its source.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .._arrays import Array
from .._tensor_info import INT32
from ..ops._sliding import Axis
from .epilogues import Epilogue
from .formula import Formula, trace
from .plan import Tensor
from .strides import collapse, dense_strides

Fold = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class Map:
    """``dst = formula(*sources)``, with the sources broadcast. An array is a constant."""

    formula: Formula
    sources: tuple[Tensor | Array, ...]
    dst: Tensor
    pitch: int | None = None

    runs_in_place = True


@dataclass(frozen=True)
class Copy:
    """Fills ``dst`` from ``src``, which is read with one stride, in elements, for each axis.

    A stride may be zero or negative. A dense copy onto its own bytes moves nothing.
    """

    src: Tensor
    dst: Tensor
    strides: tuple[int, ...]
    pitch: int | None = None

    @property
    def is_dense(self) -> bool:
        """Whether it reads one dense run of elements."""
        dims = collapse(self.dst.shape, self.strides, dense_strides(self.dst.shape))
        return all(dim.strides == (1, 1) for dim in dims)

    runs_in_place = is_dense


@dataclass(frozen=True)
class Border:
    """Copies ``src`` into a larger ``dst``, at ``before`` on each axis, and fills the rest."""

    src: Tensor
    dst: Tensor
    before: tuple[int, ...]
    mode: str
    fill: Array


class BatchAxis(NamedTuple):
    """An axis of a batch of products, with its strides in whole images and weight sets."""

    size: int
    src_stride: int
    weights_stride: int


@dataclass(frozen=True)
class Product:
    """A convolution of NHWC images. A matrix is an image one cell high, under a 1x1 window.

    ``weights`` are (sets, filters, depth), or (sets, depth, filters) unless ``depth_is_last``;
    depth runs over window rows, then window columns, then the channels of one group.
    """

    src: Tensor
    weights: Tensor
    bias: Tensor | None
    dst: Tensor
    epilogue: Epilogue
    rows: Axis
    columns: Axis
    batch: tuple[BatchAxis, ...]
    groups: int = 1
    depth_is_last: bool = True
    src_zero_point: int = 0
    weights_zero_point: int = 0
    pitch: int | None = None
    # A guess that they will not be prepared, so that packing them would be part of every run.
    weights_vary: bool = False
    # Whether the bias is an operand of the epilogue instead, since the sums have no room for it.
    adds_bias_last: bool = False

    @property
    def is_matrix(self) -> bool:
        size = self.columns.size
        return self.rows == Axis(1, 1) and self.columns == Axis(size, size)


@dataclass(frozen=True)
class Pool:
    """``dst = finish(fold of load(cell) over each window, count)``, on NHWC images."""

    src: Tensor
    dst: Tensor
    rows: Axis
    columns: Axis
    fold: Fold
    load: Formula
    finish: Formula
    count_padding: bool
    pitch: int | None = None


class Contest(NamedTuple):
    """Says which of two elements a fold would pick, so that only winners need be loaded."""

    # Of a later element and an earlier one.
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
    contest: Contest | None = None

    @property
    def dst_strides(self) -> list[int]:
        """For each axis of ``src``; zero on those that are folded."""
        kept = [1 if axis in self.axes else size for axis, size in enumerate(self.src.shape)]
        return [0 if axis in self.axes else step for axis, step in enumerate(dense_strides(kept))]

    def of_partial_results(self, partials: Tensor) -> "Reduction":
        """What is left to do once each row of ``partials`` has folded a part of the terms."""
        as_is = trace(lambda partial, position: partial, partials.dtype, INT32)
        return replace(self, src=partials, axes=frozenset({0}), load=as_is, contest=None)


@dataclass(frozen=True)
class Normalization:
    """Softmax of ``beta * src`` along the middle of three axes, stored through ``finish``."""

    src: Tensor
    dst: Tensor
    beta: float
    log: bool
    finish: Formula

    runs_in_place = True
