"""The input of one block, packed: copied with its padding, in the type that is multiplied.

The inner loop then has no border to care about. Unlike an im2col matrix, the copy holds each input
cell once, or not at all where strides or dilations skip it. Only AMX asks for repeated cells.
"""

from enum import Enum, auto
from typing import NamedTuple

from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Strip,
    VectorFormula,
    current_target,
    loop,
    maximum,
    minimum,
    strips,
    when,
    where,
)
from opslib.ops._sliding import Axis

# Whole-vector stores and whole-word loads may run this many elements past the last cell.
_SLACK = 64


class Order(Enum):
    """The order of cells along an axis. In the last two, each output has a copy of its taps."""

    AS_IN_THE_IMAGE = auto()
    BY_OUTPUT = auto()
    BY_TAP = auto()


class PackedAxis(NamedTuple):
    """Tap ``t`` of a block's output ``i`` is at ``i * output_step + t * tap_step``."""

    axis: Axis
    outputs: int
    order: Order

    @staticmethod
    def of(axis: Axis, outputs: int) -> "PackedAxis":
        """Lays the axis out in the order that takes less room."""
        orders = Order.AS_IN_THE_IMAGE, Order.BY_OUTPUT
        return min((PackedAxis(axis, outputs, order) for order in orders), key=lambda x: x.size)

    @property
    def steps(self) -> tuple[int, int]:
        """The cells from one output to the next, and from one tap to the next."""
        return {
            Order.AS_IN_THE_IMAGE: (self.axis.stride, self.axis.dilation),
            Order.BY_OUTPUT: (self.axis.taps, 1),
            Order.BY_TAP: (1, self.outputs),
        }[self.order]

    @property
    def size(self) -> int:
        output_step, tap_step = self.steps
        return (self.outputs - 1) * output_step + (self.axis.taps - 1) * tap_step + 1

    def used(self, outputs: Index) -> Index:
        return self.size - (self.outputs - outputs) * self.steps[0]

    def source(self, first_output: Scalar, position: Index) -> Scalar:
        axis = self.axis
        if self.order is Order.BY_OUTPUT:
            position = position // axis.taps * axis.stride + position % axis.taps * axis.dilation
        elif self.order is Order.BY_TAP:
            outputs = self.outputs
            position = position % outputs * axis.stride + position // outputs * axis.dilation
        return first_output * axis.stride - axis.before + position


class PackedInput(NamedTuple):
    rows: PackedAxis
    columns: PackedAxis
    channels: int

    @property
    def pitch(self) -> int:
        return self.columns.size * self.channels

    @property
    def elements(self) -> int:
        return self.rows.size * self.pitch + _SLACK

    @property
    def steps(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The elements down and across between neighbouring outputs, then between taps."""
        down, across, pitch, cell = self.rows.steps, self.columns.steps, self.pitch, self.channels
        return (down[0] * pitch, across[0] * cell), (down[1] * pitch, across[1] * cell)

    @property
    def is_filled_by_cell(self) -> bool:
        return self.columns.order is not Order.AS_IN_THE_IMAGE

    def fill(
        self,
        packed_input: Ptr,
        image: Ptr,
        steps: tuple[int, ...],
        convert: VectorFormula,
        padding: Scalar,
        corner: tuple[Scalar, Scalar],
        extent: tuple[Index, Index],
    ) -> None:
        """Copies the input of the ``extent`` outputs from ``corner`` on.

        ``steps`` are the elements from one row and one cell of the image to the next.
        """
        height, width, channels = self.rows.axis.size, self.columns.axis.size, self.channels
        cells = self.columns.used(extent[1])
        lanes = current_target().vector_bytes // packed_input.dtype.itemsize
        with loop(self.rows.used(extent[0])) as position:
            y, out = self.rows.source(corner[0], position), packed_input + position * self.pitch
            row, real_row = image + y * steps[0], (y >= 0) & (y < height)
            if self.is_filled_by_cell or steps[1] != channels:
                with loop(cells) as cell:
                    x = self.columns.source(corner[1], cell)
                    real = real_row & (x >= 0) & (x < width)
                    with when(real):
                        for strip in strips(channels, lanes):
                            value = convert((row + x * steps[1]).load(strip))
                            (out + cell * channels).store(strip, value)
                    with when(~real):
                        _pad(out + cell * channels, channels, padding)
            else:
                x = self.columns.source(corner[1], 0)
                begin = minimum(maximum(-x, 0), cells)
                end = where(real_row, minimum(maximum(width - x, begin), cells), begin)
                _pad(out, begin * channels, padding)
                real_part = out + begin * channels, row + (x + begin) * channels
                _convert(*real_part, (end - begin) * channels, convert)
                _pad(out + end * channels, (cells - end) * channels, padding)


def _pad(out: Ptr, length: Index, padding: Scalar) -> None:
    """Writes whole vectors of padding. Any excess is overwritten next, or lands in the slack."""
    lanes = current_target().vector_bytes // out.dtype.itemsize
    with loop(0, length, lanes) as offset:
        out.store(Strip.whole(offset, lanes), padding)


def _convert(out: Ptr, src: Ptr, length: Scalar, convert: VectorFormula) -> None:
    lanes = 2 * current_target().vector_bytes // out.dtype.itemsize
    with when(length >= lanes):
        with loop(0, length, lanes) as offset:
            # The last vector steps back, so as not to read past the row.
            strip = Strip.whole(minimum(offset, length - lanes), lanes)
            out.store(strip, convert(src.load(strip)))
    with when(length < lanes):
        with loop(length) as offset:
            out[offset] = convert(src[offset])
