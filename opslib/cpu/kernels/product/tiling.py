"""How a product is cut up, worked out from its shape and the target's registers and caches.

The output is a matrix of pixels by filters. Filters are cut into *panels*, a few vectors wide.
Pixels are cut into *blocks* whose input stays in the L2 cache, and those into *tiles* whose sums
stay in registers. The depth of the sum is cut into *slabs* of weights that stay in a near cache
while every tile of a block passes over them. No cut changes the order in which a sum is added.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...._arrays import CACHE_LINE, PAGE, ceil_div, even_share, round_up
from ...._lowering.tasks import Product
from ....ops._sliding import Axis
from ..._machine import Machine
from ..._step import CpuPlan
from ...codegen import Scalar, Strip, amx, cases, current_target, minimum, where
from .arithmetic import Arithmetic
from .band import Band, BandAxis
from .tile_shapes import Pixels, choose_tile

_MAX_BLOCK_PIXELS = 256
_MIN_UNITS = 8
# With this share of the taps inside the image, looking for the others does not pay.
_MOSTLY_REAL = 0.93
# A smaller block would wait for weights that come from beyond the L2 cache.
_MIN_PIXELS_TO_FETCH_FOR = 16
# Each small block reads all the weights again. Beyond this size, the output evicts some from L2.
# Matrix tiles are exempt, since large blocks cost them more.
_MAX_REREAD_BYTES = 256 * 1024
# What it costs a unit to fetch its weights, as if it had this many more pixels.
PIXELS_LOST_A_UNIT, _MATRIX_PIXELS_LOST_A_UNIT = 4, 8
# Cores seldom keep pace with one another, so the last to finish is late by a part of its unit.
_ROUNDS_OF_STRAGGLING = 0.5
# Below this, moving sums in and out of the registers costs more than the L1 cache saves.
_MIN_SLAB_WORDS = 128
# The L2 cache keeps up with the tall tiles of AVX-512, whose many sums cost more to move.
_WIDE_SLAB_WORDS = 512
# A matrix tile loads at half its speed from rows that span cache lines. Those of a band do not.
_FILTERS_WORTH_ALIGNING_FOR = 512


class Panels(NamedTuple):
    """Packed weights: for each panel, a row of ``width`` 32-bit words for each step of the sum.

    The sum runs over ``segments`` runs of ``run`` elements, each contiguous in the source and
    filled up with zero weights to a multiple of ``grain`` words. With ``offset_row``, a first row
    holds the part of each sum that the source's zero point accounts for.
    """

    groups: int
    filters: int  # of one group
    width: int
    segments: int
    run: int
    word: int
    offset_row: bool
    grain: int = 1

    @property
    def per_group(self) -> int:
        return ceil_div(self.filters, self.width)

    @property
    def total(self) -> int:
        return self.groups * self.per_group

    @property
    def run_words(self) -> int:
        return round_up(ceil_div(self.run, self.word), self.grain)

    @property
    def words(self) -> int:
        return self.segments * self.run_words

    @property
    def size(self) -> int:
        return (self.words + self.offset_row) * self.width


class Cut(NamedTuple):
    """``size`` outputs in nearly equal ``parts``, which start at multiples of ``grain``."""

    size: int
    parts: int
    grain: int = 1

    @staticmethod
    def of(size: int, wanted: int, grain: int = 1) -> "Cut":
        return Cut(size, max(1, min(ceil_div(size, wanted), size // grain)), grain)

    @property
    def smallest(self) -> int:
        return self.size if self.parts == 1 else self.size // self.grain // self.parts * self.grain

    @property
    def largest(self) -> int:
        return max(size for size, count in self.sizes if count)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each size of part, with how many have it."""
        grains, rest = divmod(self.size, self.grain)
        each, larger = divmod(grains, self.parts)
        plain = each * self.grain
        return [(plain + self.grain, larger), (plain, self.parts - larger - 1), (plain + rest, 1)]

    def shared(
        self, threads: int, others: int, *, width: int, tile: int, lost: int = PIXELS_LOST_A_UNIT
    ) -> "Cut":
        """Cut finer, if that lets the last thread finish sooner.

        An output is ``width`` pixels, and each part is a unit ``others`` times over.
        """

        def pixels(size: int) -> int:
            return round_up(size * width, tile) + lost

        def time(cut: Cut) -> float:
            # Threads take over each other's units, so only the last round waits for the largest.
            mean = sum(count * pixels(size) for size, count in cut.sizes) / cut.parts
            rounds = ceil_div(cut.parts * others, threads) + (threads > 1) * _ROUNDS_OF_STRAGGLING
            return (rounds - 1) * mean + pixels(cut.largest)

        most = min(self.parts + 2 * threads, self.size // self.grain)
        finer = (self._replace(parts=parts) for parts in range(self.parts + 1, most + 1))
        return min([self, *(cut for cut in finer if cut.smallest * width >= tile)], key=time)

    def bounds(self, part: Scalar) -> tuple[Scalar, Scalar]:
        """A part's first output, and its size. The last has the fewest grains, and the rest."""
        grains = self.size // self.grain
        start, stop = (
            (n * grains + (self.parts - 1)) // self.parts * self.grain for n in (part, part + 1)
        )
        return start, where(part.eq(self.parts - 1), self.size, stop) - start


class Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    channels: int
    panels: Panels
    # No block is smaller than a tile. Its last tile steps back rather than stick out.
    tile_height: int
    # A block is whole rows of the output, or a part of one row.
    down: Cut
    across: Cut
    # A slab is whole segments, or a part of one.
    slab_segments: int
    slab_words: int
    # Where a block's input is copied to, if it cannot be read in place.
    band: Band | None
    prefetches: bool
    # Whether input and output come from beyond the L2 cache, one small block after another.
    streams: bool
    in_matrix_tiles: bool
    # Whether a tile leaves out the segments that are padding for all of its pixels.
    skips_padding: bool
    # Whether L1 has room for one panel, but not for a block's input as well.
    panel_fills_l1: bool
    # Whether matrix tiles may take a block's pixels as one long row.
    band_is_flat: bool = False

    @property
    def blocks(self) -> int:
        return self.down.parts * self.across.parts

    @property
    def tiles(self) -> int:
        """Of the largest block."""
        return ceil_div(self.down.largest * self.across.largest, self.tile_height)

    def pairs_of_runs(self, high: int, wide: int) -> int:
        """How often the matrix tiles pass over a panel, for a block of this extent."""
        high, wide = (1, high * wide) if self.band_is_flat else (high, wide)
        return ceil_div(high * ceil_div(wide, self.tile_height), 2)

    @property
    def parked_sums(self) -> int:
        """How many wait in scratch. Matrix tiles park two runs of pixels, and their terms."""
        pixels = self.tiles * self.tile_height
        # A run is no longer than a panel is wide, so a row holds its terms.
        return (2 * self.tile_height + 2 if self.in_matrix_tiles else pixels) * self.panels.width

    @property
    def slabs_per_segment(self) -> int:
        return max(1, ceil_div(self.panels.run_words, self.slab_words))

    @property
    def slabs(self) -> int:
        return ceil_div(self.panels.segments, self.slab_segments) * self.slabs_per_segment


def choose_tiling(plan: CpuPlan, task: Product, arithmetic: Arithmetic) -> Tiling:
    target, machine, threads = plan.target, plan.machine, plan.threads
    rows, columns, channels = task.rows, task.columns, task.src.shape[-1]
    filters, pixels = task.dst.shape[-1] // task.groups, rows.outputs * columns.outputs
    if arithmetic.in_matrix_tiles:
        height, vectors = even_share(columns.outputs, amx.ROWS), 1 + (filters > amx.WORDS)
        if rows.outputs == 1 and columns.outputs > amx.ROWS:
            height = paired_height(columns.outputs)
    else:
        row_length = None if _has_blocks_within_rows(task) else columns.outputs
        layout = Pixels(pixels, channels * columns.stride, row_length)
        height, vectors = choose_tile(plan, layout, filters, arithmetic)
        if task.is_matrix and task.dst.shape[0] * task.dst.shape[-1] <= vectors * target.lanes:
            height = _height_to_share(pixels, height, threads)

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
    if arithmetic.in_matrix_tiles:
        panels = panels._replace(grain=even_share(panels.run_words, amx.WORDS))
    weights_bytes = 4 * panels.size * panels.total
    weights_stay_cached = _stay_cached(weights_bytes, machine)
    rereads_weights = weights_stay_cached and (
        weights_bytes <= _MAX_REREAD_BYTES or arithmetic.in_matrix_tiles
    )
    at_once = (
        min(2 * height, columns.outputs // height * height)
        if arithmetic.in_matrix_tiles
        else height
    )
    down, across = _choose_blocks(task, panels, at_once, rereads_weights, machine)
    others = task.dst.shape[0] * panels.total
    # Bytes are padded with their zero point, whose share of each sum has been taken off already.
    share = real_share(rows) * (1 if merged > 1 else real_share(columns))
    skips_padding = not panels.offset_row and share < _MOSTLY_REAL
    # Where tiles start decides which taps they leave out, and no thread count may change that.
    sharers = 1 if skips_padding else threads
    lost = _MATRIX_PIXELS_LOST_A_UNIT if arithmetic.in_matrix_tiles else PIXELS_LOST_A_UNIT
    if down.size > 1 and across.parts == 1:
        # A pair of runs may lie in two rows, or in more if a flat band joins short ones.
        tile = max(2 * height, amx.ROWS) if arithmetic.in_matrix_tiles else height
        down = down.shared(sharers, others, width=across.size, tile=tile, lost=lost)
    else:
        across = across.shared(sharers, others * down.parts, width=1, tile=at_once, lost=lost)
    smallest = down.smallest * across.smallest
    if across.parts == 1 and not arithmetic.in_matrix_tiles:
        height = even_share(smallest, height)
    many_tiles = smallest > 2 * height
    is_lone_and_far = pixels == height and weights_bytes > machine.l2_bytes
    copied = (
        rows.leaves_input
        or columns.leaves_input
        or arithmetic.convert_src.dtype != task.src.dtype
        or panels.run != panels.run_words * panels.word
        or (arithmetic.in_matrix_tiles and filters >= _FILTERS_WORTH_ALIGNING_FOR)
    )
    line = CACHE_LINE // 4 * panels.word
    spaced = merged == 1 and _crowds(channels, line)
    axes = BandAxis.of(rows, down.largest), BandAxis.of(columns, across.largest)
    band = Band(*axes, channels, cell=channels + line * spaced)
    is_large = task.src.info.nbytes + task.dst.info.nbytes > machine.l2_bytes
    return Tiling(
        *(rows, columns, channels, panels, height, down, across),
        *_choose_slab(panels, many_tiles, plan),
        band=band if copied else None,
        prefetches=is_lone_and_far or (many_tiles and not rereads_weights),
        # A tile of one vector has no load slot to spare, unless windows read each byte many times.
        streams=weights_stay_cached and is_large and (vectors > 1 or not task.is_matrix),
        in_matrix_tiles=arithmetic.in_matrix_tiles,
        skips_padding=skips_padding,
        panel_fills_l1=1 <= machine.l1_bytes / max(4 * panels.size, 1) < 2,
    )


def paired_height(pixels: int) -> int:
    """Of the runs of matrix tiles, which go in pairs, along so many evenly spaced pixels."""
    return ceil_div(even_share(pixels, 2 * amx.ROWS), 2)


def _height_to_share(pixels: int, height: int, threads: int) -> int:
    """With only one panel and a few tiles, lower ones give each thread as many."""
    share = pixels // threads
    return even_share(share, height) if 4 <= share < 4 * height else height


def _crowds(cell: int, line: int) -> bool:
    """Whether cells are so many lines apart that they share a few sets of the cache."""
    return cell % (8 * line) == 0


def real_share(axis: Axis) -> float:
    """Of all taps of all outputs, roughly the share that falls inside the input."""
    sample = range(0, axis.outputs, ceil_div(axis.outputs, 64))
    return sum(len(axis.real_taps(output)) for output in sample) / (len(sample) * axis.taps)


def filters_in(panel: Scalar, width: int, filters: int) -> Iterator[int]:
    """Emits the ``for`` body for a whole panel, and again for a last one that has fewer."""
    return cases(minimum(filters - panel * width, width), filter_counts(width, filters))


def filter_counts(width: int, filters: int) -> tuple[int, int]:
    """Of the first panel and of the last."""
    return min(width, filters), filters % width or width


def filter_strips(count: int) -> list[Strip]:
    lanes = current_target().lanes
    return [Strip(n, min(lanes, count - n), lanes) for n in range(0, count, lanes)]


def cycles_to_read(weights_bytes: int, machine: Machine) -> float:
    return weights_bytes / (
        machine.l2_bandwidth if _stay_cached(weights_bytes, machine) else machine.l3_bandwidth
    )


def _stay_cached(weights_bytes: int, machine: Machine) -> bool:
    return weights_bytes <= machine.l2_bytes // 4


def _has_blocks_within_rows(task: Product) -> bool:
    return task.rows.outputs == 1 or task.columns.outputs > _MAX_BLOCK_PIXELS


def _choose_blocks(
    task: Product, panels: Panels, height: int, rereads_weights: bool, machine: Machine
) -> tuple[Cut, Cut]:
    rows, columns = task.rows, task.columns
    spread = min(rows.stride, rows.taps) * min(columns.stride, columns.taps)
    pixel_bytes = max(1, task.src.shape[-1] * spread * 4 // panels.word)
    if rereads_weights and rows.taps == 1:
        # Small blocks write the output in order, and read each input while it is in L1.
        # Output rows that are whole pages apart have room in it for one tile only.
        tiles = 8 if task.dst.shape[-1] * task.dst.dtype.itemsize % PAGE else 1
        wanted = min(machine.l1_bytes // 4 // pixel_bytes, tiles * height)
    else:
        wanted = max(min(2 * machine.l2_bytes // 5 // pixel_bytes, _MAX_BLOCK_PIXELS), 8 * height)
    all_pixels = task.dst.shape[0] * rows.outputs * columns.outputs
    fewest = height if rereads_weights else max(height, _MIN_PIXELS_TO_FETCH_FOR)
    wanted = max(min(wanted, ceil_div(all_pixels * panels.total, _MIN_UNITS)), fewest)
    if _has_blocks_within_rows(task):
        return Cut.of(rows.outputs, 1), Cut.of(columns.outputs, wanted, grain=height)
    # A block's last tile repeats some work, which only many tiles make negligible.
    block_rows = ceil_div(max(wanted, 8 * height), columns.outputs)
    return Cut.of(rows.outputs, block_rows), Cut(columns.outputs, 1)


def _slab_words(width: int, plan: CpuPlan) -> int:
    if plan.target.vector_bytes == CACHE_LINE:
        return _WIDE_SLAB_WORDS
    return max(plan.machine.l1_bytes // 2 // (4 * width), _MIN_SLAB_WORDS)


def _choose_slab(panels: Panels, is_reused: bool, plan: CpuPlan) -> tuple[int, int]:
    """The segments of a slab, and the words of each."""
    words = _slab_words(panels.width, plan)
    if not is_reused or 2 * panels.words <= 3 * words:
        return panels.segments, max(1, panels.run_words)
    if 2 * panels.run_words <= 3 * words:
        return even_share(panels.segments, max(1, words // panels.run_words)), panels.run_words
    return 1, round_up(even_share(panels.run_words, words), 4)
