"""Buffers, which stand for memory while a kernel is planned, and typed views of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.tensor_info import DType, TensorInfo


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of a kernel's ``slot``, or with no slot a temporary in the workspace."""

    nbytes: int
    slot: str | None = None


@dataclass(frozen=True)
class Tensor:
    """A buffer from ``offset`` bytes on, seen as a dense tensor."""

    buffer: Buffer
    info: TensorInfo
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    def viewed(self, shape: Sequence[int], dtype: DType | None = None) -> "Tensor":
        """The same bytes under another shape or dtype, without a quantization."""
        info = TensorInfo(shape, self.dtype if dtype is None else dtype)
        return Tensor(self.buffer, info, self.offset)

    def shifted(self, elements: int) -> "Tensor":
        """A view that starts ``elements`` later. The task must keep its accesses in the buffer."""
        return Tensor(self.buffer, self.info, self.offset + elements * self.dtype.itemsize)


class Written(NamedTuple):
    """Marks the arguments of a step that it writes."""

    tensor: Tensor


def temporary(info: TensorInfo) -> Tensor:
    return Tensor(Buffer(info.nbytes), info)
