"""How a product is cut up, worked out from its shape and the target's registers and caches.

The output is a matrix of pixels by filters. Filters are cut into *panels*, a few vectors wide.
Pixels are cut into *blocks* whose input stays in the L2 cache, and those into *tiles* whose sums
stay in registers. The depth of the sum is cut into *slabs* of weights that stay in the L1 cache
while every tile of a block passes over them. No cut changes the order in which a sum is added.
"""

import os
from typing import NamedTuple

from ...._arrays import ceil_div
from ...._lowering.tasks import Product
from ....ops._sliding import Axis
from ...codegen import Target
from .arithmetic import Arithmetic
from .band import Band, BandAxis

# A tile whose rows are not evenly spaced needs a general register for each.
_MAX_SCATTERED_ROWS = 8
_MAX_EVEN_ROWS = 14
_MAX_VECTORS = 6
_MAX_BLOCK_PIXELS = 256
_MIN_UNITS = 16


class Panels(NamedTuple):
    """Packed weights: for each panel, a row of ``width`` 32-bit words for each step of the sum.

    The sum runs over ``segments`` runs of ``run`` elements, each contiguous in the source and
    filled up with zero weights to whole words. With ``offset_row``, a first row holds the part of
    each sum that the source's zero point accounts for.
    """

    groups: int
    filters: int  # of one group
    width: int
    segments: int
    run: int
    word: int
    offset_row: bool

    @property
    def per_group(self) -> int:
        return ceil_div(self.filters, self.width)

    @property
    def count(self) -> int:
        return self.groups * self.per_group

    @property
    def run_words(self) -> int:
        return ceil_div(self.run, self.word)

    @property
    def words(self) -> int:
        return self.segments * self.run_words

    @property
    def size(self) -> int:
        return (self.words + self.offset_row) * self.width


class Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    channels: int
    panels: Panels
    tile_height: int
    # A block is whole rows of the output, or a part of one row.
    block_rows: int
    block_columns: int
    # A slab is whole segments, or a part of one.
    slab_segments: int
    slab_words: int
    # Where a block's input is copied to, if it cannot be read in place.
    band: Band | None
    prefetches: bool

    @property
    def blocks_down(self) -> int:
        return ceil_div(self.rows.outputs, self.block_rows)

    @property
    def blocks_across(self) -> int:
        return ceil_div(self.columns.outputs, self.block_columns)

    @property
    def blocks(self) -> int:
        return self.blocks_down * self.blocks_across

    @property
    def block_sizes(self) -> tuple[int, int]:
        """The pixels of a whole block, and of one that the output's edge cuts short."""
        rows = self.rows.outputs - (self.blocks_down - 1) * self.block_rows
        columns = self.columns.outputs - (self.blocks_across - 1) * self.block_columns
        return self.block_rows * self.block_columns, rows * columns

    @property
    def slabs_per_segment(self) -> int:
        return max(1, ceil_div(self.panels.run_words, self.slab_words))

    @property
    def slabs(self) -> int:
        return ceil_div(self.panels.segments, self.slab_segments) * self.slabs_per_segment


def knob(name: str, default: float) -> float:
    return float(os.environ.get(name, default))


def choose_tiling(task: Product, arithmetic: Arithmetic, target: Target) -> Tiling:
    rows, columns, channels = task.rows, task.columns, task.src.shape[-1]
    filters, pixels = task.dst.shape[-1] // task.groups, rows.outputs * columns.outputs
    height, vectors = _choose_tile(pixels, filters, rows.outputs == 1, arithmetic, target)

    # Without groups or dilation, a whole row of the window is one run in memory.
    merged = columns.taps if task.groups == 1 and columns.dilation == 1 else 1
    panels = Panels(
        task.groups,
        filters,
        width=vectors * target.lanes,
        segments=rows.taps * columns.taps // merged,
        run=channels // task.groups * merged,
        word=arithmetic.word,
        offset_row=arithmetic.word == 4,
    )
    copied = (
        rows.leaves_input
        or columns.leaves_input
        or arithmetic.convert_src.dtype != task.src.dtype
        or panels.run % panels.word != 0
    )

    weight_bytes = 4 * panels.size * panels.count
    weights_stay_cached = weight_bytes <= target.l2_bytes * knob("WFIT", 0.25)
    spread = min(rows.stride, rows.taps) * min(columns.stride, columns.taps)
    pixel_bytes = max(1, channels * spread * 4 // panels.word)
    if weights_stay_cached and rows.taps == 1:
        # Small blocks write the output in order, and read each input while it is in L1.
        wanted = int(target.l1_bytes * knob("SMALLA", 0.25) // pixel_bytes)
        wanted = min(wanted, int(knob("SMALLT", 4)) * height)
    else:
        wanted = min(int(target.l2_bytes * knob("BLOCK", 0.4) // pixel_bytes), int(knob("MAXP", _MAX_BLOCK_PIXELS)))
        wanted = max(wanted, 8 * height)
    wanted = min(wanted, ceil_div(task.dst.shape[0] * pixels * panels.count, _MIN_UNITS))
    block_rows, block_columns = _choose_block(rows.outputs, columns.outputs, wanted, height)

    many_tiles = block_rows * block_columns > 2 * height
    most_words = int(target.l1_bytes * knob("SLAB", 0.5)) // (4 * panels.width)
    if not many_tiles or panels.words <= most_words * 1.5:
        slab_segments, slab_words = panels.segments, max(1, panels.run_words)
    elif panels.run_words <= most_words * 1.5:
        slab_segments = _even_share(panels.segments, max(1, most_words // panels.run_words))
        slab_words = panels.run_words
    else:
        slab_segments, slab_words = 1, 4 * ceil_div(_even_share(panels.run_words, most_words), 4)

    band = Band(BandAxis.of(rows, block_rows), BandAxis.of(columns, block_columns), channels)
    return Tiling(
        rows,
        columns,
        channels,
        panels,
        height,
        block_rows,
        block_columns,
        slab_segments,
        slab_words,
        band=band if copied else None,
        prefetches=many_tiles and not weights_stay_cached and bool(knob("PF", 1)),
    )


def _even_share(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are each at most ``most``."""
    return ceil_div(total, ceil_div(total, most))


def _choose_block(rows: int, columns: int, wanted: int, tile_height: int) -> tuple[int, int]:
    wanted = max(wanted, tile_height)
    if rows > 1 and columns <= 2 * wanted:
        return _even_share(rows, max(1, wanted // columns)), columns
    tiles = _even_share(ceil_div(columns, tile_height), wanted // tile_height)
    return 1, min(columns, tiles * tile_height)


def _choose_tile(
    pixels: int, filters: int, evenly_spaced: bool, arithmetic: Arithmetic, target: Target
) -> tuple[int, int]:
    """The height and the vectors of the tile that takes the fewest cycles for the whole output."""
    fused = target.has_fma if arithmetic.word == 1 else target.is_x86 and target.has_byte_dot
    spare = 1 if fused or arithmetic.word == 4 else 2
    total_vectors = ceil_div(filters, target.lanes)

    def tallest(vectors: int) -> int:
        fitting = (target.registers - vectors - spare) // vectors
        return min(fitting, pixels, _MAX_EVEN_ROWS if evenly_spaced else _MAX_SCATTERED_ROWS)

    def cycles(vectors: int) -> float:
        tiles = ceil_div(pixels, tallest(vectors))
        height = pixels / tiles

        def step(width: int) -> float:
            # Two multiplications and two loads a cycle, four cycles of latency. Loads also
            # compete for the caches, which is what decides between otherwise equal tiles.
            loads = (height + width) / 2
            return max(height * width / 2, loads, 4) + loads / 4 if width else 0

        return tiles * (total_vectors // vectors * step(vectors) + step(total_vectors % vectors))

    vectors = min(range(1, min(_MAX_VECTORS, total_vectors) + 1), key=cycles)
    if knob("NV", 0):
        vectors = min(int(knob("NV", 0)), total_vectors)
    return tallest(vectors), vectors
