"""Chooses the tiling of a product whose sums stay in the matrix unit's tiles.

A tile takes as long for a few pixels as for sixteen, so short output rows would leave it idle.
A *flattened* input repeats cells to space all pixels evenly, so that a tile can span several rows.
"""

from opslib._core.arrays import CACHE_LINE, ceil_div, even_share
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.tasks.products import Product
from opslib.cpu._codegen import amx
from opslib.cpu._plan import CpuPlan
from ..arithmetic import Arithmetic, whole_grain
from ..cuts import Panels
from ..gemm.packed_input import Order, PackedAxis, PackedInput
from ..gemm.tiling import Tiling, choose_blocks, panels_of, share_blocks, stay_cached, tiling_of

# The fewest pixels for which AMX beats vectors: in one row, or in an input that must be flattened.
_LEAST_RUN, _LEAST_FLATTENED_RUN = 4, 8
# Fetching its weights costs a unit of work as much as this many more pixels would.
_PIXELS_LOST_A_UNIT = 8
# A matrix tile loads at half its speed from rows that span cache lines, as unpacked ones may.
_FILTERS_WORTH_ALIGNING_FOR = 512
# The cycles of one multiplication into all four tiles of sums, with the input in the L2 cache.
_STEP_CYCLES = 100
# The cycles to pack a cache line of input, and to locate a cell if cells are copied one by one.
_LINE_CYCLES, _CELL_CYCLES = 4, 4


def has_a_run(task: Product) -> bool:
    """Whether there are enough pixels for the matrix unit to beat the vector unit."""
    wide = task.columns.outputs
    return wide >= _LEAST_RUN or task.rows.outputs * wide >= _LEAST_FLATTENED_RUN


def amx_panels(task: Product, arithmetic: Arithmetic) -> Panels:
    filters = task.dst.shape[-1] // task.groups
    panels = panels_of(task, arithmetic, amx.WORDS * (1 + (filters > amx.WORDS)))
    if arithmetic.total == FLOAT32:
        return panels._replace(grain=whole_grain(panels.run_words))
    return panels._replace(grain=even_share(panels.run_words, amx.WORDS))


def amx_tiling(plan: CpuPlan, task: Product, arithmetic: Arithmetic) -> Tiling:
    wide, filters = task.columns.outputs, task.dst.shape[-1] // task.groups
    is_long_row = task.rows.outputs == 1 and wide > amx.ROWS
    height = _paired_height(wide) if is_long_row else even_share(wide, amx.ROWS)
    panels = amx_panels(task, arithmetic)
    rereads_weights = stay_cached(panels.nbytes, plan.machine)
    # Tiles take two runs of pixels at a time, from two rows, or from more if the input is flat.
    within_a_row, across_rows = min(2 * height, wide // height * height), max(2 * height, amx.ROWS)
    blocks = choose_blocks(task, panels, within_a_row, rereads_weights, plan.machine)
    blocks = share_blocks(
        task,
        blocks,
        panels,
        plan.threads,
        heights=(across_rows, within_a_row),
        lost=_PIXELS_LOST_A_UNIT,
    )
    tiling = tiling_of(
        plan,
        task,
        arithmetic,
        panels,
        tile_height=height,
        blocks=blocks,
        rereads_weights=rereads_weights,
        wants_packing=filters >= _FILTERS_WORTH_ALIGNING_FOR,
    )._replace(
        in_matrix_tiles=True, panel_fills_l1=1 <= plan.machine.l1_bytes / (4 * panels.size) < 2
    )
    return _flattened(plan, tiling, task.dst.shape[0]) or tiling


def _paired_height(pixels: int) -> int:
    """The tile height that covers so many evenly spaced pixels in equal pairs of tiles."""
    return ceil_div(even_share(pixels, 2 * amx.ROWS), 2)


def _flattened(plan: CpuPlan, plain: Tiling, images: int) -> Tiling | None:
    """The ``plain`` tiling with a flattened input, or None if that would not be quicker."""
    down, rows, wide = plain.down, plain.rows, plain.columns.outputs
    # A block is either one row or less, which is flat already, or several whole rows.
    if down.largest == 1:
        return None
    # Both orders space the output rows evenly. The image's is smaller, but needs a stride of 1.
    windows_overlap = rows.stride == 1 and rows.dilation <= down.largest
    packed_input = PackedInput(
        PackedAxis(rows, down.largest, Order.AS_IN_THE_IMAGE if windows_overlap else Order.BY_TAP),
        PackedAxis(plain.columns, wide, Order.BY_OUTPUT),
        plain.channels,
    )
    if packed_input.elements * 4 // plain.panels.word > plan.machine.l2_bytes // 2:
        return None
    height = min(_paired_height(down.largest * wide), down.smallest * wide)
    flat = plain._replace(tile_height=height, packed_input=packed_input, input_is_flat=True)
    # Each thread packs a block's input for itself, so only its own panels repay that.
    panels = min(
        plain.panels.total, ceil_div(images * down.parts * plain.panels.total, plan.threads)
    )
    return flat if _cycles(flat, panels) < _cycles(plain, panels) else None


def _cycles(tiling: Tiling, panels: int) -> float:
    """What an average block costs a thread that packs its input and multiplies so many panels."""
    down, packed = tiling.down, tiling.packed_input
    pairs = sum(n * tiling.pairs_of_runs(high, tiling.across.size) for high, n in down.sizes)
    steps = pairs / down.parts * panels * tiling.panels.words / tiling.panels.grain
    if not packed:
        return steps * _STEP_CYCLES
    filling = packed.elements / CACHE_LINE * _LINE_CYCLES
    filling += packed.is_filled_by_cell * packed.elements / packed.channels * _CELL_CYCLES
    return steps * _STEP_CYCLES + filling
