"""The tasks of copies, padding and changes of shape or order."""

from dataclasses import dataclass

from opslib._core.arrays import Array
from opslib._core.sizes import largest
from ..strides import LoopAxis, collapse, dense_strides
from ..tensors import Tensor


@dataclass(frozen=True)
class Copy:
    """Fills ``dst`` from ``src``, which is read with one stride, in elements, for each axis.

    A stride may be zero or negative. A dense copy onto its own bytes moves nothing.
    """

    src: Tensor
    dst: Tensor
    strides: tuple[int, ...]

    @staticmethod
    def of_bytes(src: Tensor, dst: Tensor) -> "Copy":
        return Copy(src, dst, dense_strides(dst.shape))

    @property
    def is_dense(self) -> bool:
        """Whether it reads one dense run of elements."""
        dims = collapse(self.dst.shape, self.strides, dense_strides(self.dst.shape))
        return all(dim.strides == (1, 1) for dim in dims)

    runs_in_place = is_dense

    def takes(self, field: str, tensor: Tensor) -> bool:
        return True

    def loops(self, parts: int) -> list[LoopAxis]:
        """The axes in the order of ``dst``'s memory, with each element in that many parts."""
        axes = zip(self.dst.shape, self.strides, self.dst.steps, strict=True)
        scaled = [(size, read * parts, write * parts) for size, read, write in axes]
        if self.dst.strides is not None:
            scaled.sort(key=lambda axis: -largest(abs(axis[2])))
        return collapse(*zip(*scaled, (parts, 1, 1), strict=True))


@dataclass(frozen=True)
class Border:
    """Copies ``src`` into a larger ``dst``, at ``before`` on each axis, and fills the rest."""

    src: Tensor
    dst: Tensor
    before: tuple[int, ...]
    mode: str
    fill: Array
