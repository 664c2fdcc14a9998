"""The product kernel: the loops over blocks, panels and slabs, and the register tile inside."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from ...._arrays import CACHE_LINE, ceil_div
from ...._lowering.epilogues import Extent
from ...._lowering.strides import Dim
from ...._tensor_info import FLOAT32, INT32, UINT8
from ...codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    cases,
    concat,
    current_target,
    loop,
    minimum,
    when,
)
from ...codegen.dot import dot
from .._epilogue import Finish
from .._indexing import coordinates, offsets, rows_of
from .tiling import Tiling


class _Cells(NamedTuple):
    """Where a block's input is, in the image or in a band. Steps count elements."""

    origin: Ptr
    output_steps: tuple[int, int]
    tap_steps: tuple[int, int]


def multiply(
    src: Ptr,
    packed: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    convert: VectorFormula,
    padding: Scalar,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    band: Ptr,
    partial_sums: Ptr,
    units: Span,
    *,
    tiling: Tiling,
    batch: tuple[Dim, ...],
    extents: tuple[Extent, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one block."""
    rows, columns, panels = tiling.rows, tiling.columns, tiling.panels
    finish = Finish(formula, operands, extents, panels.groups * panels.filters)
    with rows_of(units, panels.total) as (block, block_panels):
        image, down, across = coordinates(block, (0, tiling.down.parts, tiling.across.parts))
        (top, high), (left, wide) = tiling.down.bounds(down), tiling.across.bounds(across)
        src_image, weight_set = offsets(image, batch, 2)
        x = src + src_image * (rows.size * columns.size * tiling.channels)
        if tiling.band:
            tiling.band.fill(band, x, convert, padding, corner=(top, left), extent=(high, wide))
        cells = _band_cells(band, tiling) if tiling.band else _image_cells(x, top, left, tiling)
        pixel = (image * rows.outputs + top) * columns.outputs + left

        with loop(block_panels) as index:
            group, within = coordinates(index, (0, panels.per_group))
            first = group * panels.filters + within * panels.width
            counts = (
                min(panels.width, panels.filters),
                panels.filters % panels.width or panels.width,
            )
            for count in cases(
                minimum(panels.filters - within * panels.width, panels.width), counts
            ):
                _Panel(
                    tiling,
                    count,
                    cells._replace(
                        origin=cells.origin + group * (tiling.channels // panels.groups)
                    ),
                    packed + (weight_set * panels.total + index) * (panels.size * panels.word),
                    None if bias is None else bias + first,
                    dst + (pixel * pitch + first),
                    pitch,
                    finish.moved(pixel, first),
                    partial_sums,
                ).run(pixels=high * wide)


def _image_cells(image: Ptr, top: Scalar, left: Scalar, tiling: Tiling) -> _Cells:
    rows, columns, cell = tiling.rows, tiling.columns, tiling.channels
    pitch = columns.size * cell
    steps = rows.stride * pitch, columns.stride * cell
    origin = image + (top * steps[0] + left * steps[1])
    return _Cells(origin, steps, (rows.dilation * pitch, columns.dilation * cell))


def _band_cells(origin: Ptr, tiling: Tiling) -> _Cells:
    assert tiling.band is not None
    (rows, columns, cell), pitch = tiling.band, tiling.band.pitch
    return _Cells(
        origin,
        (rows.output_step * pitch, columns.output_step * cell),
        (rows.tap_step * pitch, columns.tap_step * cell),
    )


@dataclass
class _Panel:
    """Emits one unit: ``filters`` columns of a block's output."""

    tiling: Tiling
    filters: int
    cells: _Cells
    weights: Ptr
    bias: Ptr | None
    out: Ptr
    pitch: int
    finish: Finish
    partial_sums: Ptr

    @property
    def strips(self) -> list[Strip]:
        lanes = current_target().lanes
        return [
            Strip(n, min(lanes, self.filters - n), lanes) for n in range(0, self.filters, lanes)
        ]

    def run(self, pixels: Scalar) -> None:
        height = self.tiling.tile_height
        tiles = (pixels + height - 1) // height

        def first_pixel(tile: Scalar) -> Scalar:
            return minimum(tile * height, pixels - height)

        with loop(self.tiling.slabs) as slab:
            with loop(tiles) as tile:
                self._tile(tile, first_pixel(tile), slab)
        if self.finish.is_long:
            with loop(tiles) as tile:
                with loop(height) as row:
                    sums = [self.partial_sums.load(strip) for strip in self._parking(tile, row)]
                    self._store([sums], first_pixel(tile) + row)

    def _parking(self, tile: Scalar, row: Index) -> list[Strip]:
        """Where a row's sums wait between slabs, and for a long epilogue."""
        start = (tile * self.tiling.tile_height + row) * self.tiling.panels.width
        return [Strip.whole(start + strip.offset, strip.lanes) for strip in self.strips]

    def _tile(self, tile: Scalar, pixel: Scalar, slab: Scalar) -> None:
        starts, slabs = self._initial_sums(), self.tiling.slabs
        sums = [[Var(start) for start in starts] for _ in range(self.tiling.tile_height)]

        def parked() -> Iterator[tuple[Var, Strip]]:
            for row, totals in enumerate(sums):
                yield from zip(totals, self._parking(tile, row), strict=True)

        def park() -> None:
            for total, strip in parked():
                self.partial_sums.store(strip, total.value)

        if slabs > 1:
            with when(slab > 0):
                for total, strip in parked():
                    total.value = self.partial_sums.load(strip)
        self._accumulate(sums, pixel, slab, tile)
        if self.finish.is_long:
            park()
            return
        if slabs > 1:
            with when(slab < slabs - 1):
                park()
        with when(slab.eq(slabs - 1)):
            self._store([[total.value for total in totals] for totals in sums], pixel)

    def _initial_sums(self) -> list[Vec]:
        dtype = self.partial_sums.dtype
        starts = []
        for strip in self.strips:
            start = Vec.full(0, dtype) if self.bias is None else self.bias.load(strip).to(dtype)
            if self.tiling.panels.offset_row:
                start += self.weights.as_type(INT32).load(Strip.whole(strip.offset, strip.lanes))
            starts.append(start)
        return starts

    def _rows(self, pixel: Scalar) -> list[Index]:
        """The offsets of a tile's rows: constants from its first row on, if they are even."""
        down, across = self.cells.output_steps
        height, columns = self.tiling.tile_height, self.tiling.columns.outputs
        if self.tiling.down.largest == 1 or down == columns * across:
            return [row * across for row in range(height)]
        gap = down - columns * across
        pixels = [pixel + row for row in range(height)]
        return [n * across + n // columns * gap for n in pixels]

    def _accumulate(self, sums: list[list[Var]], pixel: Scalar, slab: Scalar, tile: Scalar) -> None:
        tiling, panels = self.tiling, self.tiling.panels
        first_segment = slab // tiling.slabs_per_segment * tiling.slab_segments
        first_word = slab % tiling.slabs_per_segment * tiling.slab_words
        segments = minimum(panels.segments - first_segment, tiling.slab_segments)
        words = minimum(panels.run_words - first_word, tiling.slab_words)
        unroll = _unrolling(tiling, products=len(sums) * len(sums[0]))
        row_elements = panels.width * panels.word
        segments_across = panels.segments // tiling.rows.taps

        # While the tiles pass over this slab, each fetches its share of the next one.
        slab_bytes = tiling.slab_segments * tiling.slab_words * panels.width * 4
        tiles = ceil_div(tiling.down.smallest * tiling.across.smallest, tiling.tile_height)
        fetch_bytes = ceil_div(unroll * panels.width * 4, tiles)
        body = self.weights + panels.offset_row * row_elements
        slab_start = body + (first_segment * panels.run_words + first_word) * row_elements
        ahead = Var(segments * words * (panels.width * 4) + tile * ceil_div(slab_bytes, tiles))

        rows = self._rows(pixel)
        with loop(segments) as index:
            down, across = coordinates(first_segment + index, (0, segments_across))
            tap = down * self.cells.tap_steps[0] + across * self.cells.tap_steps[1]
            origin = self.cells.origin + (tap + first_word * panels.word)
            if isinstance(rows[-1], int):
                origin = (origin + pixel * self.cells.output_steps[1]).opaque()
                inputs = [origin + row for row in rows]
            else:
                inputs = [(origin + row).opaque() for row in rows]
            weights = (slab_start + index * (panels.run_words * row_elements)).opaque()
            with loop(0, words, unroll) as word:
                position = word * panels.word
                _add_products(
                    sums,
                    [x + position for x in inputs],
                    weights + word * row_elements,
                    unroll,
                    row_elements,
                )
                if tiling.prefetches:
                    for offset in range(0, fetch_bytes, CACHE_LINE):
                        (slab_start.as_type(UINT8) + ahead.value + offset).prefetch(level=2)
                    ahead.value += fetch_bytes

    def _store(self, sums: list[list[Vec]], pixel: Scalar) -> None:
        strips = self.strips
        # Narrow results are packed more cheaply from several vectors at once.
        together = 1 if self.out.dtype.itemsize == 4 else 4 if len(strips) == 4 else 2
        for first in range(0, len(strips), together):
            parts = strips[first : first + together]
            strip = Strip(
                parts[0].offset, sum(p.length for p in parts), sum(p.lanes for p in parts)
            )
            finish = self.finish.of(strip)
            for row, totals in enumerate(sums):
                total = concat(totals[first : first + together])
                (self.out + (pixel + row) * self.pitch).store(strip, finish(total, pixel + row))


def _add_products(
    sums: list[list[Var]], cells: list[Ptr], weights: Ptr, steps: int, pitch: int
) -> None:
    """Some steps of every sum in the tile. Each is a word of every row, times a row of weights."""
    target = current_target()
    lanes = target.vector_bytes // weights.dtype.itemsize
    totals = [[total.value for total in row] for row in sums]
    for step in range(steps):
        columns = [
            weights.load(Strip.whole(step * pitch + n * lanes, lanes)) for n in range(len(sums[0]))
        ]
        for row, cell in zip(totals, cells, strict=True):
            word = cell.as_type(FLOAT32 if cell.dtype == FLOAT32 else INT32)[step]
            repeated = word.broadcast(target.lanes).bits_as(cell.dtype)
            row[:] = (
                dot(total, repeated, column) for total, column in zip(row, columns, strict=True)
            )
    for variable, total in zip(chain(*sums), chain(*totals), strict=True):
        variable.value = total


def _unrolling(tiling: Tiling, products: int) -> int:
    """Steps a pass of the inner loop: enough to hide the loop itself, and no remainder."""
    most = max(1, 48 // products)
    lengths = tiling.slab_words, tiling.panels.run_words
    return next(n for n in range(min(most, 4), 0, -1) if all(size % n == 0 for size in lengths))
