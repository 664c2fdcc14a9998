"""The tasks of convolutions, fully connected layers and matrix products."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from opslib._core.arrays import Array
from opslib._core.sizes import varies
from opslib.ops._sliding import Axis
from ..formulas.tracing import Formula
from ..tensors import Tensor, image_steps

Extent = Literal["single", "filter", "element"]


class Epilogue(NamedTuple):
    """A formula of the sum and of one element from each operand.

    An operand has a single element, or one for each filter, or one for each of the output's.
    """

    formula: Formula
    operands: tuple[Array | Tensor, ...] = ()

    def extents(self, filters: int) -> tuple[Extent, ...]:
        by_size: dict[int, Extent] = {1: "single", filters: "filter"}
        return tuple(by_size.get(math.prod(x.shape), "element") for x in self.operands)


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
    # Set if the bias is an operand of the epilogue, because it could overflow the int32 sums.
    adds_bias_last: bool = False
    # Set if the weights are int8 within `REDUCED_RANGE`.
    has_reduced_range: bool = False
    # Set if a loop multiplies by the same weights in each turn, which repays packing them.
    is_repeated: bool = False

    def takes(self, field: str, tensor: Tensor) -> bool:
        if field == "src":
            return tensor.has_dense_rows and not varies(image_steps(tensor)[1:])
        return field == "dst" and tensor.pitch is not None and not varies(tensor.pitch)

    @property
    def packs_once(self) -> bool:
        """Whether the weights are likely to be packed once, to serve inputs of any size."""
        return self.weights.shape[0] == 1 or self.is_repeated

    @property
    def is_matrix(self) -> bool:
        size = self.columns.size
        return self.rows == Axis(1, 1) and self.columns == Axis(size, size)


class Origins(NamedTuple):
    """For each output along an axis: the part it comes from, and its offset within each source.

    ``offsets`` has a column for each part of the other axis, since the two parts pick the source.
    """

    parts: Array
    offsets: Array


@dataclass(frozen=True)
class Interleaving:
    """Copies each pixel of NHWC ``dst`` from the source for its row's part and its column's.

    ``sources`` are a grid of those parts, row after row. The pixel's position in its source is the
    sum of the image's offset, the row's and the column's, in elements.
    """

    sources: tuple[Tensor, ...]
    dst: Tensor
    image_strides: Array
    rows: Origins
    columns: Origins
