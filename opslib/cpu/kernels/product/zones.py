"""Zones: rectangles of outputs whose windows have the same taps inside the image.

Dilated windows have a few large zones. A block in one needs no band, and multiplies no padding.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ...._arrays import Array, ceil_div, round_up
from ....ops._sliding import Axis
from ...codegen import Index, Scalar, loop, maximum, where
from .._sliding import real_taps
from .panel import Panel, Slab
from .tile_shapes import MAX_SCATTERED_ROWS
from .tiling import PIXELS_LOST_A_UNIT, Cut, Tiling, real_share

# Moving a tile's sums in and out of the registers for each tap, in steps of the sum.
_PARKING_WORDS = 6
# What a product costs with a band to fill and to keep in the cache, beside one without.
_BAND_COST = 1.06
# Blocks are listed one by one, which must not make configuring slow.
_MAX_BLOCKS = 4096


class Block(NamedTuple):
    top: int
    high: int
    left: int
    wide: int


def in_zones(plain: Tiling) -> tuple[Tiling, Array] | None:
    """The tiling and the table of its `Block`s, if that is quicker than the ``plain`` one."""
    rows, columns = plain.rows, plain.columns
    taps_lie_apart = plain.panels.segments == rows.taps * columns.taps
    if not (plain.skips_padding and taps_lie_apart) or plain.panels.segments > _MAX_BLOCKS:
        return None
    if not (blocks := _blocks(rows, columns, plain.down.largest * plain.across.largest)):
        return None
    tiling = plain._replace(
        tile_height=min(plain.tile_height, MAX_SCATTERED_ROWS),
        # The table has the real blocks. This one stands for the largest, to size buffers by.
        down=Cut(1, 1),
        across=Cut(max(block.high * block.wide for block in blocks), 1),
        slab_segments=1,
        band=None,
        streams=False,
        skips_padding=False,
    )
    return (
        (tiling, np.array(blocks, np.int64)) if _pays(tiling, blocks, plain.tile_height) else None
    )


def _spans(axis: Axis) -> list[tuple[int, int]]:
    """The first output and the size of each zone. A tap enters or leaves the image between two."""
    edges = {
        min(max(ceil_div(cell + axis.before - tap * axis.dilation, axis.stride), 0), axis.outputs)
        for tap, cell in product(range(axis.taps), (0, axis.size))
    }
    return [(start, stop - start) for start, stop in pairwise(sorted({0, *edges, axis.outputs}))]


def _blocks(rows: Axis, columns: Axis, most_pixels: int) -> list[Block]:
    """None at all if they would be too many, or if a window has nothing but padding."""
    blocks: list[Block] = []
    for (top, high), (left, wide) in product(_spans(rows), _spans(columns)):
        across = Cut.of(wide, most_pixels)
        down = Cut.of(high, most_pixels // across.largest)
        is_empty = not (rows.real_taps(top) and columns.real_taps(left))
        if is_empty or len(blocks) + down.parts * across.parts > _MAX_BLOCKS:
            return []
        blocks += [Block(*y, *x) for y, x in product(_parts(down, top), _parts(across, left))]
    return blocks


def _parts(cut: Cut, start: int) -> Iterator[tuple[int, int]]:
    for size, count in cut.sizes:
        for _ in range(count):
            yield start, size
            start += size


def _pays(tiling: Tiling, blocks: list[Block], plain_height: int) -> bool:
    rows, columns, words = tiling.rows, tiling.columns, tiling.panels.run_words

    def products(block: Block) -> int:
        pixels = round_up(block.high * block.wide, tiling.tile_height) + PIXELS_LOST_A_UNIT
        return pixels * len(rows.real_taps(block.top)) * len(columns.real_taps(block.left))

    # Plain tiles leave out padding too, but not at the sides if they span two rows or two zones.
    spanning = min(2 * (plain_height - 1) / columns.outputs, 1)
    share = real_share(rows) * (spanning + (1 - spanning) * real_share(columns))
    plain = rows.outputs * columns.outputs * tiling.panels.words * share
    return sum(map(products, blocks)) * (words + _PARKING_WORDS) < _BAND_COST * plain


class ZonePanel(Panel):
    """One panel of a block that lies in one zone. A slab is one tap, or a part of one."""

    def _slabs(self) -> Iterator[Slab]:
        tiling, (top, left) = self.tiling, self.cells.corner
        rows, columns, each = tiling.rows, tiling.columns, tiling.slabs_per_segment
        (first_row, row_stop), (first, stop) = real_taps(rows, top), real_taps(columns, left)
        with loop(first_row, row_stop) as row, loop(first * each, stop * each) as slab:
            ends_row, is_last_row = slab.eq(stop * each - 1), row.eq(row_stop - 1)
            # Up to the next real tap, which after the last row is the next panel's first.
            rows_left_out = where(is_last_row, rows.taps - (row_stop - first_row), 0)
            taps_left_out = (rows_left_out + 1) * columns.taps - (stop - first)
            yield Slab(
                row * (columns.taps * each) + slab,
                is_first=row.eq(first_row) & slab.eq(first * each),
                is_last=is_last_row & ends_row,
                gap=where(ends_row, taps_left_out, 0),
            )

    def _places(self, pixel: Scalar, count: int) -> list[tuple[Scalar, Scalar]]:
        """Rows and columns. A tile larger than its block starts below 0, and repeats pixel 0."""
        wide = self.extent[1]
        start = maximum(pixel, 0)
        places = [(start // wide, start % wide)]
        for n in range(1, count):
            y, x = places[-1]
            x = where(pixel + n > 0, x + 1, x)
            places.append((where(x < wide, y, y + 1), where(x < wide, x, 0)))
        return places

    def _rows(self, pixel: Scalar) -> tuple[Index, list[Index]]:
        down, across = self.cells.output_steps
        return 0, [y * down + x * across for y, x in self._places(pixel, self.tiling.tile_height)]

    def _outputs(self, pixel: Scalar, count: int) -> list[Scalar]:
        return [y * self.tiling.columns.outputs + x for y, x in self._places(pixel, count)]
