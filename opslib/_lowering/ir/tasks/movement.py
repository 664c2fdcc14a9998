"""The tasks of copies, padding and changes of shape or order."""

from dataclasses import dataclass

from opslib._core.arrays import Array
from ..strides import collapse, dense_strides
from ..tensors import Tensor


@dataclass(frozen=True)
class Copy:
    """Fills ``dst`` from ``src``, which is read with one stride, in elements, for each axis.

    A stride may be zero or negative. A dense copy onto its own bytes moves nothing.
    """

    src: Tensor
    dst: Tensor
    strides: tuple[int, ...]
    pitch: int | None = None

    @staticmethod
    def of_bytes(src: Tensor, dst: Tensor) -> "Copy":
        return Copy(src, dst, dense_strides(dst.shape))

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
