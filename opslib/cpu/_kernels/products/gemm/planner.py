"""Chooses the tiling of a product whose sums stay in vector registers."""

from opslib._core.arrays import CACHE_LINE, ceil_div, even_share, round_up
from opslib._lowering.ir.tasks.products import Product
from opslib.cpu._plan import CpuPlan
from opslib.ops._sliding import Axis
from ..arithmetic import Arithmetic
from ..cuts import PIXELS_LOST_A_UNIT, Panels
from ..tile_shapes import MANY_PIXELS, Pixels, choose_tile
from .tiling import (
    Tiling,
    choose_blocks,
    has_blocks_within_rows,
    panels_of,
    share_blocks,
    stay_cached,
    tiling_of,
)

# With this share of the taps inside the image, skipping those in the padding does not pay.
_MOSTLY_REAL = 0.93
# Each small block reads all the weights again. Beyond this size, the output evicts some from L2.
_MAX_REREAD_BYTES = 256 * 1024


def vector_panels(plan: CpuPlan, task: Product, arithmetic: Arithmetic) -> Panels:
    """How to pack the weights. One set of them is packed alike for all sizes of the input."""
    pixels = _pixels(task)
    pixels = Pixels(MANY_PIXELS, pixels.pitch) if task.packs_once else pixels
    _, vectors = choose_tile(plan, pixels, task.dst.shape[-1] // task.groups, arithmetic)
    return panels_of(task, arithmetic, vectors * plan.target.lanes)


def vector_tiling(plan: CpuPlan, task: Product, arithmetic: Arithmetic, packed: Panels) -> Tiling:
    height, width = _tile(plan, task, arithmetic, packed)
    panels = packed._replace(width=width, abreast=width // packed.width)
    rereads_weights = (
        stay_cached(panels.nbytes, plan.machine) and panels.nbytes <= _MAX_REREAD_BYTES
    )
    skips_padding = _skips_padding(task, panels)
    down, across = share_blocks(
        task,
        choose_blocks(task, panels, height, rereads_weights, plan.machine),
        panels,
        # Tile bounds decide which padding is skipped, so they must not depend on the threads.
        1 if skips_padding else plan.threads,
        heights=(height, height),
        lost=PIXELS_LOST_A_UNIT,
    )
    smallest = down.smallest * across.smallest
    height = even_share(smallest, height) if across.parts == 1 else height
    tiling = tiling_of(
        plan,
        task,
        arithmetic,
        panels,
        tile_height=height,
        blocks=(down, across),
        rereads_weights=rereads_weights,
    )._replace(skips_padding=skips_padding)
    return _with_k_blocks(plan, tiling) if smallest > 2 * height else tiling


def _pixels(task: Product) -> Pixels:
    columns = task.columns
    row_length = None if has_blocks_within_rows(task) else columns.outputs
    pitch = task.src.shape[-1] * columns.stride
    return Pixels(task.rows.outputs * columns.outputs, pitch, row_length)


def _tile(plan: CpuPlan, task: Product, arithmetic: Arithmetic, packed: Panels) -> tuple[int, int]:
    """The size of the register tile, in pixels and in filters."""
    pixels, least = _pixels(task), packed.width // plan.target.lanes
    height, vectors = choose_tile(plan, pixels, packed.filters, arithmetic, packed_vectors=least)
    width, share = vectors * plan.target.lanes, pixels.total // plan.threads
    # With only one panel and a few tiles, shorter tiles let the threads have equal shares.
    is_one_panel = task.is_matrix and task.dst.shape[0] * task.dst.shape[-1] <= width
    if is_one_panel and 4 <= share < 4 * height:
        height = even_share(share, height)
    return height, width


def _skips_padding(task: Product, panels: Panels) -> bool:
    # Bytes are padded with their zero point, whose share of each sum has been taken off already.
    if panels.offset_row:
        return False
    # Only whole segments can be left out, and one may be a whole row of the window.
    has_column_segments = panels.segments > task.rows.taps or task.columns.taps == 1
    across = _real_share(task.columns) if has_column_segments else 1
    return _real_share(task.rows) * across < _MOSTLY_REAL


def _real_share(axis: Axis) -> float:
    """Roughly the share of all windows' taps that fall inside the input, not in its padding."""
    sample = range(0, axis.outputs, ceil_div(axis.outputs, 64))
    return sum(len(axis.real_taps(output)) for output in sample) / (len(sample) * axis.taps)


def _with_k_blocks(plan: CpuPlan, tiling: Tiling) -> Tiling:
    """Cuts the depth, so that the weights stay in a near cache while many tiles pass over them."""
    panels = tiling.panels
    words = max(plan.machine.l1_bytes // 2 // (4 * panels.width), plan.machine.least_k_block)
    if plan.target.vector_bytes == CACHE_LINE:
        # The L2 cache keeps up with the tall tiles of AVX-512, whose many sums cost more to spill.
        words = 4 * plan.machine.least_k_block
    if 2 * panels.words <= 3 * words:
        return tiling
    if 2 * panels.run_words <= 3 * words:
        segments = even_share(panels.segments, max(1, words // panels.run_words))
        return tiling._replace(k_block_segments=segments)
    return tiling._replace(
        k_block_segments=1, k_block_words=round_up(even_share(panels.run_words, words), 4)
    )
