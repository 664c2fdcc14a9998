"""Tasks: the few generic computations that all operators come down to.

A backend implements these, and knows nothing of layouts, activations or quantization. Those of the
detection operators are in `box_tasks`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._arrays import Array
from ..ops._sliding import Axis
from .epilogues import Epilogue
from .formula import Formula
from .plan import Tensor

Fold = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class Map:
    """``dst = formula(*sources)``, with the sources broadcast. An array is a constant."""

    formula: Formula
    sources: tuple[Tensor | Array, ...]
    dst: Tensor


@dataclass(frozen=True)
class Copy:
    """Fills ``dst`` from ``src``, which is read with one stride, in elements, for each axis.

    A dense copy onto its own bytes moves nothing.
    """

    src: Tensor
    dst: Tensor
    strides: tuple[int, ...]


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


@dataclass(frozen=True)
class Normalization:
    """Softmax of ``beta * src`` along the middle of three axes, stored through ``finish``."""

    src: Tensor
    dst: Tensor
    beta: float
    log: bool
    finish: Formula
