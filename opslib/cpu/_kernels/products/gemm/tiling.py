"""The sizes of the GEMM's loops (see `blocks`), and what the vector and AMX planners share.

No choice of sizes changes the order in which a sum is added.
"""

from typing import NamedTuple

from opslib._core.arrays import PAGE, ceil_div
from opslib._core.sizes import largest
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import image_steps
from opslib.cpu._machine import Machine
from opslib.cpu._plan import CpuPlan
from opslib.ops._sliding import Axis
from ..arithmetic import Arithmetic
from ..cuts import Cut, Panels
from .packed_input import PackedAxis, PackedInput

_MAX_BLOCK_PIXELS = 256
_MIN_UNITS = 8
# A smaller block would wait for weights that come from beyond the L2 cache.
_MIN_PIXELS_TO_FETCH_FOR = 16


class Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    channels: int
    # The elements from one image, row and cell of the input to the next.
    src_steps: tuple[int, int, int]
    panels: Panels
    # No block is smaller than a tile. Its last tile steps back rather than stick out.
    tile_height: int
    # A block is whole rows of the output, or a part of one row.
    down: Cut
    across: Cut
    # A k-block is whole segments (contiguous parts of the window), or a part of one.
    k_block_segments: int
    k_block_words: int
    # Where a block's input is copied to, if it cannot be read in place.
    packed_input: PackedInput | None
    # Whether the inner loop prefetches weights.
    prefetches: bool
    # Whether it also prefetches the next block's input and output, which come from beyond L2.
    streams: bool
    in_matrix_tiles: bool = False
    # Whether a tile leaves out the segments that are padding for all of its pixels.
    skips_padding: bool = False
    # Whether L1 has room for one panel, but not for a block's input as well.
    panel_fills_l1: bool = False
    # Whether matrix tiles may take a block's pixels as one long row.
    input_is_flat: bool = False
    # If the number of pixels varies: the tile height that a run takes, and all that it may take.
    heights: tuple[int, tuple[int, ...]] | None = None

    @property
    def blocks(self) -> int:
        return self.down.parts * self.across.parts

    @property
    def tiles(self) -> int:
        """The number of tiles in the largest block."""
        return ceil_div(self.down.largest * self.across.largest, self.tile_height)

    def pairs_of_runs(self, high: int, wide: int) -> int:
        """How often the matrix tiles pass over a panel, for a block of this extent."""
        high, wide = (1, high * wide) if self.input_is_flat else (high, wide)
        return ceil_div(high * ceil_div(wide, self.tile_height), 2)

    @property
    def spilled_sums(self) -> int:
        """How many sums wait in scratch. AMX spills two tiles of pixels, and a term for each."""
        # A lower tile may stick out further than the highest does.
        pixels = (self.tiles + bool(self.heights)) * self.tile_height
        # An AMX tile is no higher than a panel is wide, so one more row holds its pixels' terms.
        return (2 * self.tile_height + 2 if self.in_matrix_tiles else pixels) * self.panels.width

    @property
    def k_blocks_per_segment(self) -> int:
        return max(1, ceil_div(self.panels.run_words, self.k_block_words))

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.panels.segments, self.k_block_segments) * self.k_blocks_per_segment


def panels_of(task: Product, arithmetic: Arithmetic, width: int) -> Panels:
    rows, columns, groups = task.rows, task.columns, task.groups
    # Without groups or dilation, a whole row of the window is one run in memory.
    has_gaps = groups > 1 or columns.dilation > 1 or image_steps(task.src)[2] != task.src.shape[-1]
    merged = 1 if has_gaps else columns.taps
    return Panels(
        groups,
        task.dst.shape[-1] // groups,
        width=width,
        segments=rows.taps * columns.taps // merged,
        run=task.src.shape[-1] // groups * merged,
        word=arithmetic.word,
        offset_row=arithmetic.word == 4,
        grain=1 + arithmetic.in_pairs,
        in_pairs=arithmetic.in_pairs,
    )


def tiling_of(
    plan: CpuPlan,
    task: Product,
    arithmetic: Arithmetic,
    panels: Panels,
    *,
    tile_height: int,
    blocks: tuple[Cut, Cut],
    rereads_weights: bool,
    wants_packing: bool = False,
) -> Tiling:
    """Completes a planner's choice of tiles and blocks. The depth is left as one k-block."""
    rows, columns, channels, machine = task.rows, task.columns, task.src.shape[-1], plan.machine
    down, across = blocks
    needs_packing = (
        rows.leaves_input
        or columns.leaves_input
        or arithmetic.convert_src.dtype != task.src.dtype
        or panels.run != panels.run_words * panels.word
    )
    packed_input = PackedInput(
        PackedAxis.of(rows, down.largest), PackedAxis.of(columns, across.largest), channels
    )
    has_many_tiles = down.smallest * across.smallest > 2 * tile_height
    is_one_tile = rows.outputs * columns.outputs == tile_height
    is_large = task.src.info.nbytes + task.dst.info.nbytes > machine.l2_bytes
    # A tile of one vector has no load slot to spare, unless windows read each byte many times.
    has_time_to_fetch = panels.width > plan.target.lanes or not task.is_matrix
    return Tiling(
        rows=rows,
        columns=columns,
        channels=channels,
        src_steps=image_steps(task.src),
        panels=panels,
        tile_height=tile_height,
        down=down,
        across=across,
        k_block_segments=panels.segments,
        k_block_words=max(1, panels.run_words),
        packed_input=packed_input if needs_packing or wants_packing else None,
        prefetches=(is_one_tile and panels.nbytes > machine.l2_bytes)
        or (has_many_tiles and not rereads_weights),
        streams=stay_cached(panels.nbytes, machine) and is_large and has_time_to_fetch,
    )


def stay_cached(weights_bytes: int, machine: Machine) -> bool:
    return largest(weights_bytes) <= machine.l2_bytes // 4


def has_blocks_within_rows(task: Product) -> bool:
    return task.rows.outputs == 1 or task.columns.outputs > _MAX_BLOCK_PIXELS


def choose_blocks(
    task: Product, panels: Panels, height: int, rereads_weights: bool, machine: Machine
) -> tuple[Cut, Cut]:
    rows, columns = task.rows, task.columns
    spread = min(rows.stride, rows.taps) * min(columns.stride, columns.taps)
    pixel_bytes = max(1, task.src.shape[-1] * spread * 4 // panels.word)
    if rereads_weights and rows.taps == 1:
        # Small blocks write the output in order, and read each input while it is in L1.
        # If output pixels are whole pages apart, they share L1's sets and only one tile fits.
        tiles = 8 if task.dst.shape[-1] * task.dst.dtype.itemsize % PAGE else 1
        wanted = min(machine.l1_bytes // 4 // pixel_bytes, tiles * height)
    else:
        wanted = max(min(2 * machine.l2_bytes // 5 // pixel_bytes, _MAX_BLOCK_PIXELS), 8 * height)
    all_pixels = task.dst.shape[0] * rows.outputs * columns.outputs
    fewest = height if rereads_weights else max(height, _MIN_PIXELS_TO_FETCH_FOR)
    wanted = max(min(wanted, ceil_div(all_pixels * panels.total, _MIN_UNITS)), fewest)
    if has_blocks_within_rows(task):
        return Cut.of(rows.outputs, 1), Cut.of(columns.outputs, wanted, grain=height)
    # A block's last tile repeats some work, which only many tiles make negligible.
    block_rows = ceil_div(max(wanted, 8 * height), columns.outputs)
    return Cut.of(rows.outputs, block_rows), Cut(columns.outputs, 1)


def share_blocks(
    task: Product,
    blocks: tuple[Cut, Cut],
    panels: Panels,
    threads: int,
    *,
    heights: tuple[int, int],
    lost: int,
) -> tuple[Cut, Cut]:
    """Cuts the blocks finer if that lets the threads finish sooner. See `Cut.shared`.

    ``heights`` are the pixels done at a time: in a block of several rows, and within one row.
    """
    (down, across), others = blocks, task.dst.shape[0] * panels.total
    if down.size > 1 and across.parts == 1:
        return down.shared(threads, others, width=across.size, tile=heights[0], lost=lost), across
    return down, across.shared(threads, others * down.parts, width=1, tile=heights[1], lost=lost)
