"""One panel of one block: the loops over k-blocks and register tiles, and the stores."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib._core.tensor_info import INT32, UINT8
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Strip,
    Var,
    Vec,
    current_target,
    loop,
    minimum,
    when,
    where,
)
from opslib.cpu._codegen.memory import STREAM_DISTANCE
from opslib.cpu._kernels.common.coordinates import coordinates
from opslib.cpu._kernels.common.epilogue import Finish, Piece
from opslib.ops._sliding import Axis
from ..cuts import filter_strips
from ..neon import add_in_pairs, in_squares
from ..registers import add_products, unrolling
from .streams import Stream
from .tiling import Tiling

# Where the number of tiles varies, this many are enough to prefetch a whole k-block.
_FEW_TILES = 3


class Cells(NamedTuple):
    """Where a block's input is, in the image or in a packed input. Steps count elements."""

    origin: Ptr
    output_steps: tuple[int, int]
    tap_steps: tuple[int, int]
    # The row and the column of the block's first output.
    corner: tuple[Scalar, Scalar]

    def tap(self, segment: Scalar, tiling: Tiling) -> Index:
        """The offset from a window's corner of a segment: a contiguous part of the window."""
        down, across = coordinates(segment, (0, tiling.panels.segments // tiling.rows.taps))
        return down * self.tap_steps[0] + across * self.tap_steps[1]


@dataclass
class Panel:
    """Emits one unit: ``filters`` columns of a block's output."""

    tiling: Tiling
    filters: int
    cells: Cells
    # The rows and the columns of the block's outputs.
    extent: tuple[Scalar, Scalar]
    weights: Ptr
    bias: Ptr | None
    out: Ptr
    pitch: int
    finish: Finish
    partial_sums: Ptr
    pixel_terms: Ptr | None
    streams: list[Stream]
    # The source's zero point, if the offset row has yet to be multiplied by it.
    src_zero: Scalar | None

    @classmethod
    @contextmanager
    def running(
        cls, tiling: Tiling, spilled: Ptr, dst: Ptr, pitch: int, finish: Finish, has_terms: bool
    ) -> Iterator[Callable[..., "Panel"]]:
        """Yields the constructor of panels. AMX overrides this to set up and release its tiles."""
        yield cls

    @property
    def strips(self) -> list[Strip]:
        return filter_strips(self.filters)

    @property
    def columns(self) -> list[int]:
        """Where each strip's weights are, in words from the start of a row of them."""
        return [
            self.tiling.panels.column(n) for n in range(0, self.filters, current_target().lanes)
        ]

    def run(self) -> None:
        height, pixels = self.tiling.tile_height, self.extent[0] * self.extent[1]
        tiles = (pixels + height - 1) // height

        def first_pixel(tile: Scalar) -> Scalar:
            return minimum(tile * height, pixels - height)

        with loop(self.tiling.k_blocks) as k_block:
            with loop(tiles) as tile:
                self._tile(tile, first_pixel(tile), k_block)
        if self.finish.is_long:
            with loop(tiles) as tile:
                self._store_spilled(tile, first_pixel(tile))

    def _store_spilled(self, tile: Scalar, pixel: Scalar) -> None:
        height = self.tiling.tile_height
        at_once = min(max(1, self.finish.pieces_together(self.out) // len(self.strips)), height)
        with loop(0, height, at_once) as start:
            first = minimum(start, height - at_once) if height % at_once else start
            rows = (self._spill_place(tile, first + row) for row in range(at_once))
            self._store([list(map(self.partial_sums.load, row)) for row in rows], pixel + first)

    def _spill_place(self, tile: Scalar, row: Index) -> list[Strip]:
        """Where a row's sums wait between k-blocks, and for a long epilogue."""
        start = (tile * self.tiling.tile_height + row) * self.tiling.panels.width
        return [Strip.whole(start + strip.offset, strip.lanes) for strip in self.strips]

    def _tile(self, tile: Scalar, pixel: Scalar, k_block: Scalar) -> None:
        starts, k_blocks = self.initial_sums(), self.tiling.k_blocks
        sums = [[Var(start) for start in starts] for _ in range(self.tiling.tile_height)]

        def spilled() -> Iterator[tuple[Var, Strip]]:
            for row, totals in enumerate(sums):
                yield from zip(totals, self._spill_place(tile, row), strict=True)

        def spill() -> None:
            for total, strip in spilled():
                self.partial_sums.store(strip, total.value)

        if k_blocks > 1:
            with when(k_block > 0):
                for total, strip in spilled():
                    total.value = self.partial_sums.load(strip)
        with in_squares(sums) if self.tiling.panels.in_pairs else nullcontext(sums) as own:
            self._accumulate(own, pixel, k_block, tile)
        if self.finish.is_long:
            spill()
            return
        if k_blocks > 1:
            with when(k_block < k_blocks - 1):
                spill()
        with when(k_block.eq(k_blocks - 1)):
            self._store([[total.value for total in totals] for totals in sums], pixel)

    def initial_sums(self) -> list[Vec]:
        dtype = self.partial_sums.dtype
        starts = []
        for strip, column in zip(self.strips, self.columns, strict=True):
            start = Vec.full(0, dtype) if self.bias is None else self.bias.load(strip).to(dtype)
            if self.tiling.panels.offset_row:
                offset = self.weights.as_type(INT32).load(Strip.whole(column, strip.lanes))
                start += offset if self.src_zero is None else offset * -self.src_zero.to(INT32)
            starts.append(start)
        return starts

    def _rows(self, pixel: Scalar) -> tuple[Index, list[Index]]:
        """The input offset of each pixel of a tile, as a shared base and an offset from that."""
        down, across = self.cells.output_steps
        height, columns = self.tiling.tile_height, self.tiling.columns.outputs
        gap = 0 if self.tiling.down.largest == 1 else down - columns * across

        def offset(n: Scalar) -> Scalar:
            return n * across + n // columns * gap if gap else n * across

        if not gap or columns % height == 0:
            return offset(pixel), [row * across for row in range(height)]
        return 0, [offset(pixel + row) for row in range(height)]

    def _meets_input(self, segment: Scalar, pixel: Scalar) -> Scalar:
        """False if, for every pixel of the tile, the segment is padding."""
        tiling, (top, left) = self.tiling, self.cells.corner
        rows, columns, last = tiling.rows, tiling.columns, pixel + (tiling.tile_height - 1)
        per_row = tiling.panels.segments // rows.taps
        down, across = coordinates(segment, (0, per_row))
        (y0, x0), (y1, x1) = (coordinates(n, (0, columns.outputs)) for n in (pixel, last))

        def meets(axis: Axis, tap: Scalar, first: Scalar, last: Scalar) -> Scalar:
            shift = tap * axis.dilation - axis.before
            return (last * axis.stride + shift >= 0) & (first * axis.stride + shift < axis.size)

        result = meets(rows, down, top + y0, top + y1)
        if per_row > 1:
            result &= y0.ne(y1) | meets(columns, across, left + x0, left + x1)
        return result

    def _accumulate(
        self, sums: list[list[Var]], pixel: Scalar, k_block: Scalar, tile: Scalar
    ) -> None:
        tiling, panels = self.tiling, self.tiling.panels
        # With a single k-block, the bounds of the loops below are constants.
        number = k_block if tiling.k_blocks > 1 else 0
        first_segment = number // tiling.k_blocks_per_segment * tiling.k_block_segments
        first_word = number % tiling.k_blocks_per_segment * tiling.k_block_words
        segments = minimum(panels.segments - first_segment, tiling.k_block_segments)
        words = minimum(panels.run_words - first_word, tiling.k_block_words)
        lengths = tiling.k_block_words, panels.run_words
        add = add_in_pairs if panels.in_pairs else add_products
        products = len(sums) * len(sums[0])
        unroll = math.gcd(4, *lengths) if panels.in_pairs else unrolling(lengths, products)
        row_elements = panels.packed.width * panels.word

        row_bytes = row_elements * self.weights.dtype.itemsize
        k_block_bytes = tiling.k_block_segments * tiling.k_block_words * row_bytes
        tiles: Any = ceil_div(tiling.down.smallest * tiling.across.smallest, tiling.tile_height)
        most_bytes = ceil_div(unroll * row_bytes, tiles)
        if tiling.across.estimates:
            most_bytes = ceil_div(unroll * row_bytes, _FEW_TILES)
            tiles = (self.extent[1] + (tiling.tile_height - 1)) // tiling.tile_height
        fetch_bytes = ceil_div(unroll * row_bytes, tiles)
        firsts = range(0, self.filters, current_target().lanes)
        starts = [panels.column(n, 1 + panels.in_pairs) * panels.word for n in firsts]
        # Each packed panel is a stream of its own.
        packed_bytes = panels.packed.size * row_bytes // panels.packed.width
        fetched = range(
            0, ceil_div(self.filters, panels.packed.width) * packed_bytes, packed_bytes or 1
        )
        body = self.weights + panels.offset_row * row_elements
        k_block_start = body + (first_segment * panels.run_words + first_word) * row_elements
        # While the tiles pass over this k-block of weights, each prefetches a share of the next.
        # A lone tile fetches its own weights, a page before it needs them.
        next_k_block = segments * words * row_bytes
        share = next_k_block + tile * ceil_div(k_block_bytes, tiles)
        ahead, level = (Var(STREAM_DISTANCE), 1) if tiles == 1 else (Var(share), 2)

        before = (first_segment * panels.run_words + first_word) * tiling.tiles
        streams = [x.skipped(before + tile * segments * words) for x in self.streams]
        first_row, rows = self._rows(pixel)
        with loop(segments) as index:
            tap = self.cells.tap(first_segment + index, tiling)
            origin = self.cells.origin + (tap + first_word * panels.word)
            if isinstance(rows[-1], int):
                origin = (origin + first_row).opaque()
                inputs = [origin + row for row in rows]
            else:
                inputs = [(origin + row).opaque() for row in rows]
            weights = (k_block_start + index * (panels.run_words * row_elements)).opaque()
            steps = words
            if tiling.skips_padding:
                steps = where(self._meets_input(first_segment + index, pixel), words, 0)
            with loop(0, steps, unroll) as word:
                position = word * panels.word
                cells = [x + position for x in inputs]
                add(sums, cells, weights + word * row_elements, unroll, row_elements, starts)
                for stream in streams:
                    stream.fetch(word + index * words, unroll)
                if tiling.prefetches:
                    later = k_block_start.as_type(UINT8) + ahead.value
                    for start, offset in product(fetched, range(0, most_bytes, CACHE_LINE)):
                        (later + (start + offset)).prefetch(level=level)
                    ahead.value += fetch_bytes

    def _store(self, sums: list[list[Vec]], pixel: Scalar) -> None:
        pieces = []
        for row, totals in enumerate(sums):
            own = pixel + row
            if self.pixel_terms:
                totals = [total + self.pixel_terms[own] for total in totals]
            pairs = zip(self.strips, totals, strict=True)
            pieces += [Piece(own, strip, total) for strip, total in pairs]
        self.finish.store(pieces, self.out, self.pitch)
