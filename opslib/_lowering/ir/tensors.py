"""Buffers, which stand for memory while a kernel is planned, and typed views of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opslib._core.arrays import Array
from opslib._core.tensor_info import DType, TensorInfo
from .strides import broadcast_strides, collapse, dense_strides


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of a kernel's ``slot``, or with no slot a temporary in the workspace."""

    nbytes: int
    slot: str | None = None
    # How far into it a slot's address points. Negative strides put elements before the first.
    lead: int = 0
    # Set if it has no memory of its own, but stands for a part of another buffer.
    alias: "Alias | None" = None


class Move(NamedTuple):
    """An address grows by ``pace`` bytes with each turn of the loop that has this counter."""

    counter: Buffer
    pace: int


class Alias(NamedTuple):
    start: "Tensor"
    moves: tuple[Move, ...] = ()


@dataclass(frozen=True)
class Tensor:
    """A buffer from ``offset`` bytes on, seen as a tensor. Its info never has strides."""

    buffer: Buffer
    info: TensorInfo
    offset: int = 0
    # Counted in elements, and None if it is dense. Only a task that `takes` it gets such a tensor.
    strides: tuple[int, ...] | None = None

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, whether it is dense or not."""
        return self.strides or dense_strides(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.offset == 0 and self.strides is None and self.info.nbytes == self.buffer.nbytes

    @property
    def run(self) -> int:
        """How many elements are contiguous at the end."""
        axes = collapse(self.shape, self.steps)
        return axes[-1].size if axes and axes[-1].strides == (1,) else 1

    @property
    def has_dense_rows(self) -> bool:
        return self.shape[-1:] in ((), (1,)) or self.steps[-1] == 1

    @property
    def pitch(self) -> int | None:
        """The elements from one row to the next, if rows are dense and evenly spaced."""
        axes = collapse(self.shape[:-1], self.steps[:-1])
        if len(axes) > 1 or not self.has_dense_rows:
            return None
        return axes[0].strides[0] if axes else self.shape[-1]

    def strided(self, strides: Sequence[int]) -> "Tensor":
        is_dense = [x.strides for x in collapse(self.shape, strides)] in ([], [(1,)])
        return replace(self, strides=None if is_dense else tuple(strides))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    def viewed(self, shape: Sequence[int], dtype: DType | None = None) -> "Tensor":
        """The same bytes under another shape or dtype, without a quantization."""
        assert self.strides is None
        info = TensorInfo(shape, self.dtype if dtype is None else dtype)
        return Tensor(self.buffer, info, self.offset)

    def reshaped(self, shape: Sequence[int]) -> "Tensor":
        """As `viewed`, but it keeps a quantization that is per tensor."""
        return replace(self.viewed(shape), info=replace(self.info, shape=tuple(shape)))

    def shifted(self, elements: int) -> "Tensor":
        """A view that starts ``elements`` later. The task must keep its accesses in the buffer."""
        return replace(self, offset=self.offset + elements * self.dtype.itemsize)

    def aliased(self, *moves: Move) -> "Tensor":
        """The same elements as the whole of a buffer, which may move on with a loop's turns."""
        if self.is_whole and not moves:
            return self
        return replace(self, buffer=Buffer(self.info.nbytes, alias=Alias(self, moves)), offset=0)

    def located(self) -> tuple[Buffer, int, tuple[Move, ...]]:
        """The buffer that has the memory, the offset in it at first, and how that moves."""
        if (alias := self.buffer.alias) is None:
            return self.buffer, self.offset, ()
        buffer, offset, moves = alias.start.located()
        return buffer, offset + self.offset, moves + alias.moves

    def start(self, dtype: DType) -> "Tensor":
        """Only where it begins, for a step that is told the rest in other ways."""
        return Tensor(self.buffer, TensorInfo((0,), dtype), self.offset)


def strides_in(operand: Tensor | Array, rank: int) -> tuple[int, ...]:
    """The strides of a tensor or of a dense constant that is broadcast to ``rank`` axes."""
    own = operand.strides if isinstance(operand, Tensor) else None
    return broadcast_strides(operand.shape, rank, own)


class Written(NamedTuple):
    """Marks the arguments of a step that it writes."""

    tensor: Tensor


def temporary(info: TensorInfo) -> Tensor:
    return Tensor(Buffer(info.nbytes), info)


def pitch_of(tensor: Tensor) -> int:
    assert tensor.pitch is not None
    return tensor.pitch


def image_steps(images: Tensor) -> tuple[int, int, int]:
    """The elements from one image, row and cell to the next. A lone row or cell counts as dense."""
    (_, height, width, channels), (image, row, cell, _) = images.shape, images.steps
    return image, 0 if height == 1 else row, channels if width == 1 else cell
