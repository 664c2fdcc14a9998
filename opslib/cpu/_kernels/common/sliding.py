"""The walk that depthwise convolution and pooling share: windows over NHWC, channels in lanes.

A tile is a few neighbouring outputs of one row. Their windows overlap, so each input cell is
loaded once for all of them. Taps outside the image are left out rather than padded.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from opslib._core.arrays import ceil_div, even_share
from opslib._core.sizes import largest, varies
from opslib._lowering.ir.tasks.pooling import Pool
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import image_steps, pitch_of
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    loop,
    maximum,
    minimum,
)
from opslib.ops._sliding import Axis
from .coordinates import coordinates
from .epilogue import Finish

# Beyond these, writing out every tap of every border tile would make too much code.
_MAX_UNROLLED_TAPS = 64
_MAX_BORDER_TILES = 5
_MAX_BORDER_TAPS = 160


class Place(NamedTuple):
    """An output pixel's position, and the number of its taps that fell inside the image."""

    row: Scalar
    column: Index
    # The pixel's flat index across all images.
    pixel: Scalar
    real_taps: Index


class Fold(Protocol):
    """What is done with the cells of each window, for one strip of output channels."""

    @property
    def finish(self) -> VectorFormula | Finish: ...

    @property
    def finished_together(self) -> int: ...

    def strips(self) -> Iterator[Strip]: ...

    def start(self, strip: Strip) -> Vec: ...

    def load(self, cell: Ptr, strip: Strip) -> Vec: ...

    def weight(self, tap: Index, strip: Strip) -> Vec | None: ...

    def add(self, total: Vec, cell: Vec, weight: Vec | None) -> Vec: ...

    def store(self, strip: Strip, totals: Sequence[tuple[Vec, Place]]) -> None: ...


class Walk(NamedTuple):
    rows: Axis
    columns: Axis
    src_channels: int
    dst_channels: int
    # The elements from one image, row and cell of the input to the next.
    src_steps: tuple[int, ...]
    dst_pitch: int
    tile: int

    @staticmethod
    def of(task: Pool | Product, *, most: int) -> "Walk":
        """A walk in tiles of at most ``most`` outputs, as equal as they can be."""
        width, channels = task.columns.outputs, task.dst.shape[-1]
        tile = min(largest(width), most) if varies(width) else even_share(width, most)
        src, pitch = task.src, pitch_of(task.dst)
        return Walk(task.rows, task.columns, src.shape[-1], channels, image_steps(src), pitch, tile)


def real_taps(axis: Axis, output: Index, *, padded: bool = False) -> tuple[Index, Index]:
    """The range of a window's taps that fall inside the image, or inside its padding too."""
    if isinstance(axis.size + axis.outputs + axis.before, int) and not axis.leaves_input:
        return 0, axis.taps
    start = output * axis.stride - axis.before
    low, high = (-axis.before, axis.size + axis.after) if padded else (0, axis.size)

    def taps_below(limit: int) -> Index:
        return minimum((maximum(limit - start, 0) + axis.dilation - 1) // axis.dilation, axis.taps)

    return taps_below(low), taps_below(high)


def slide(src: Ptr, units: Span, walk: Walk, fold: Fold) -> None:
    """A unit is one row of the output."""
    rows, columns, width = walk.rows, walk.columns, walk.tile
    # The tiles from `first` to `last` are whole, and all their taps are inside the image.
    tiles = ceil_div(columns.outputs, width)
    first = minimum(ceil_div(ceil_div(columns.before, columns.stride), width), tiles)
    room = maximum(columns.size + columns.before - columns.reach + columns.stride, 0)
    last = maximum(first, minimum(room // columns.stride, columns.outputs) // width)
    is_fixed = isinstance(last, int)

    with loop(units) as unit:
        image, row = coordinates(unit, (0, rows.outputs))
        first_cell = src + image * walk.src_steps[0]
        line = _Line(first_cell, unit * columns.outputs, row, walk, fold)
        if columns.taps > _MAX_UNROLLED_TAPS:
            line.cells(0, columns.outputs)
        else:
            border_tiles = first + tiles - last
            most_tiles = min(_MAX_BORDER_TILES, _MAX_BORDER_TAPS // columns.taps)
            unrolled = is_fixed and bool(border_tiles <= most_tiles)
            line.border(0, minimum(first * width, columns.outputs), unrolled)
            if not is_fixed or first < last:
                with loop(first * width, last * width, width) as column:
                    line.tile(column, [range(columns.taps)] * width)
            line.border(last * width, columns.outputs, unrolled)


class _Line:
    """Emits parts of one output row."""

    def __init__(
        self, image: Ptr, first_pixel: Scalar, row: Scalar, walk: Walk, fold: Fold
    ) -> None:
        self.image, self.row, self.walk, self.fold = image, row, walk, fold
        self.first_pixel = first_pixel
        self.first_tap, self.end_tap = real_taps(walk.rows, row)

    def border(self, begin: Any, end: Any, unrolled: bool) -> None:
        if not unrolled and (not isinstance(end - begin, int) or begin < end):
            self.cells(begin, end)
            return
        for column in range(begin, end, self.walk.tile):
            outputs = range(column, min(column + self.walk.tile, end))
            self.tile(column, [self.walk.columns.real_taps(output) for output in outputs])

    def tile(self, column: Index, taps: list[range]) -> None:
        """Emits neighbouring outputs. ``taps`` are the horizontal taps of each inside the image."""
        axis, fold = self.walk.columns, self.fold
        users: dict[int, list[tuple[int, int]]] = {}
        for output, real in enumerate(taps):
            for tap in real:
                offset = output * axis.stride + tap * axis.dilation
                users.setdefault(offset, []).append((output, tap))

        for strip in fold.strips():
            start = fold.start(strip)
            totals = [Var(start) for _ in taps]
            with loop(self.first_tap, self.end_tap) as tap_row:
                corner = self._corner(tap_row, column)
                weights = [
                    fold.weight(tap_row * axis.taps + tap, strip) for tap in range(axis.taps)
                ]
                values = [total.value for total in totals]
                for offset in sorted(users):
                    cell = fold.load(corner + offset * self.walk.src_steps[2], strip)
                    for output, tap in users[offset]:
                        values[output] = fold.add(values[output], cell, weights[tap])
                for total, value in zip(totals, values, strict=True):
                    total.value = value
            self._finish(column, strip, [total.value for total in totals], taps)

    def _finish(self, column: Index, strip: Strip, totals: list[Vec], taps: list[range]) -> None:
        if not self.fold.finish.is_long:
            places = (self._place(column + n, len(real)) for n, real in enumerate(taps))
            self.fold.store(strip, list(zip(totals, places, strict=True)))
            return
        lanes, count = totals[0].lanes, len(totals)
        spilled = Ptr.on_stack(totals[0].dtype, count * lanes)
        for n, total in enumerate(totals):
            spilled.store(Strip.nth(n, lanes), total)
        at_once = min(self.fold.finished_together, count)
        with loop(0, count, at_once) as start:
            results = []
            for index in (minimum(start, count - at_once) + n for n in range(at_once)):
                first, stop = real_taps(self.walk.columns, column + index)
                total = spilled.load(Strip.nth(index, lanes))
                results.append((total, self._place(column + index, stop - first)))
            self.fold.store(strip, results)

    def cells(self, begin: int, end: int) -> None:
        """Emits outputs one at a time, with their taps found at run time."""
        axis, fold = self.walk.columns, self.fold
        with loop(begin, end) as column:
            first, stop = real_taps(axis, column)
            for strip in fold.strips():
                total = Var(fold.start(strip))
                with loop(self.first_tap, self.end_tap) as tap_row:
                    corner = self._corner(tap_row, column)
                    with loop(first, stop) as tap:
                        cell = fold.load(
                            corner + tap * axis.dilation * self.walk.src_steps[2], strip
                        )
                        weight = fold.weight(tap_row * axis.taps + tap, strip)
                        total.value = fold.add(total.value, cell, weight)
                fold.store(strip, [(total.value, self._place(column, stop - first))])

    def _corner(self, tap_row: Scalar, column: Index) -> Ptr:
        rows, columns = self.walk.rows, self.walk.columns
        y = self.row * rows.stride + tap_row * rows.dilation - rows.before
        x = column * columns.stride - columns.before
        return self.image + (y * self.walk.src_steps[1] + x * self.walk.src_steps[2])

    def _place(self, column: Index, taps_across: Index) -> Place:
        taps = (self.end_tap - self.first_tap) * taps_across
        return Place(self.row, column, self.first_pixel + column, taps)
